#include "transports/rdma/verbs/setup.hpp"

#include <sys/resource.h>

#include <bit>
#include <cerrno>
#include <cstdio>
#include <cstring>

#include "os/random.hpp"
#include "transports/stream/ops.hpp"

namespace stepwire {
namespace {

constexpr uint32_t kBits24Max = (1 << 24) - 1;
// A bound on what a hardware driver pins for a connection's queues.
constexpr uint64_t kQueueBytesMax = 256 << 10;

uint64_t pinned_bytes() noexcept {
  unsigned long kibibytes = 0;
  FILE* const status = std::fopen("/proc/self/status", "re");
  for (char line[256]; status && std::fgets(line, sizeof line, status);) {
    if (!std::strncmp(line, "VmPin:", 6)) kibibytes = std::strtoul(line + 6, nullptr, 10);
  }
  if (status) std::fclose(status);
  return kibibytes << 10;
}

// Throws STEPWIRE_MEMLOCK_LIMIT if `ulimit -l` accounts for a failure of verbs.
void blame_memlock(int cause, uint32_t ring_bytes) {
  rlimit limit{};
  getrlimit(RLIMIT_MEMLOCK, &limit);
  if ((cause != ENOMEM && cause != EPERM) || limit.rlim_cur == RLIM_INFINITY) return;
  const uint64_t pinned = pinned_bytes(), needed = 2 * ring_bytes;
  if (pinned + needed + kQueueBytesMax <= limit.rlim_cur) return;
  const std::string smaller =
      concat({", or add ?ring_bytes=", RdmaOptions::kRingBytesMin, " to the URL"});
  throw Error(
      STEPWIRE_MEMLOCK_LIMIT,
      {"an RDMA connection needs ", grouped(needed),
       " bytes of pinned memory, but the process has ", grouped(pinned),
       " pinned already and its limit is ", grouped(limit.rlim_cur),
       "; raise `ulimit -l` (docker run --ulimit memlock=-1; systemd's LimitMEMLOCK=infinity)",
       ring_bytes > RdmaOptions::kRingBytesMin ? smaller : ""});
}

uint32_t power_of_two(const JsonObject& message, const char* name, uint32_t low, uint32_t high) {
  const uint64_t value = message.number(name, low, high);
  if (!std::has_single_bit(value)) throw message.invalid({"`", name, "` must be a power of two"});
  return value;
}

std::string number_or_null(std::optional<uint32_t> number) {
  return number ? concat({*number}) : "null";
}

}  // namespace

RdmaResources::RdmaResources(std::unique_ptr<Stream> tcp) : lifeline(std::move(tcp)) {
  epoll.add(lifeline.stream->fd(), POLLIN);
}

std::string RdmaResources::explain(int cause) const {
  const ibv_wc& failed = rings.failed_completion();
  if (failed.status == IBV_WC_SUCCESS) return os_error(cause).message;
  char vendor_error[16];
  std::snprintf(vendor_error, sizeof vendor_error, "0x%x", failed.vendor_err);
  return concat({"an RDMA request failed with status ", static_cast<int>(failed.status), ", '",
                 ibv_wc_status_str(failed.status), "' (vendor error ", vendor_error, ")"});
}

bool RdmaSetUp::ask() {
  if (stage_ == Stage::kStart) {
    open();
    send_offer();
    stage_ = Stage::kAwaitOffer;
  }
  if (stage_ == Stage::kAwaitOffer) {
    auto body = receive(kRdmaOfferOp);
    if (!body) return false;
    connect(read_offer(JsonObject(std::move(*body), "Offer")));
    pin_and_send_ring();
    resources_.rings.knock();
    stage_ = Stage::kAwaitRing;
  }
  if (receive_ring()) return true;
  has_heard();  // This throws if the knock has failed.
  return false;
}

bool RdmaSetUp::answer() {
  if (stage_ == Stage::kStart) {
    auto body = receive(kRdmaOfferOp);
    if (!body) return false;
    const Offer theirs = read_offer(JsonObject(std::move(*body), "Offer"));
    open();
    connect(theirs);
    send_offer();
    stage_ = Stage::kAwaitRing;
  }
  if (stage_ == Stage::kAwaitRing) {
    if (!receive_ring()) return false;
    stage_ = Stage::kAwaitKnock;
  }
  if (has_heard()) {
    pin_and_send_ring();
    return true;
  }
  if (resources_.lifeline.receive_short())
    throw Error(STEPWIRE_BAD_FRAME, {"expected a write over RDMA"});
  return false;
}

std::optional<std::string> RdmaSetUp::receive(uint16_t expected_op) {
  std::optional<ShortFrame> frame = resources_.lifeline.receive_short();
  if (!frame) return std::nullopt;
  if (frame->status == STEPWIRE_UNREACHABLE) throw os_error(ENETDOWN, {frame->body});
  if (frame->status && frame->status != STEPWIRE_BAD_FRAME) throw frame->refusal();
  if (frame->op != expected_op)
    throw Error(STEPWIRE_BAD_FRAME, {"only one side speaks rdma://; check the URL's scheme"});
  return std::move(frame->body);
}

void RdmaSetUp::open() {
  const int socket = resources_.lifeline.stream->fd();
  resources_.devices = Devices::shared();
  const Devices::Choice choice =
      resources_.devices->choose(IpAddress::of_socket(socket), options_.wanted);
  const Port& port = choice.port;
  options_.check_pkey(port);
  place_ = concat({port.device, " port ", port.number, ", whose GID ", choice.gid.describe()});
  resources_.device = choice.device;
  resources_.device->add_lifeline(socket);
  QueuePair& queue = resources_.rings.queue;
  check(queue.open(choice.device->context(), port.number, choice.gid.index, options_.pkey_index),
        "create a queue pair");
  resources_.epoll.add(queue.fd(), POLLIN);

  ours_ = {{}, options_.ring_bytes, port.needs_grh, options_.traffic_class, options_.service_level};
  ours_.path.number = queue.number();
  random_bytes(3).copy(reinterpret_cast<char*>(&ours_.path.first_packet), 3);
  ours_.path.mtu_bytes = port.mtu_bytes;
  ours_.path.lid = port.lid;
  std::memcpy(ours_.path.gid, choice.gid.address.s6_addr, sizeof ours_.path.gid);
}

void RdmaSetUp::send_offer() {
  const Path& path = ours_.path;
  const std::string_view gid(reinterpret_cast<const char*>(path.gid), sizeof path.gid);
  resources_.lifeline.send_short(
      kRdmaOfferOp,
      concat({R"({"qp":)", path.number, R"(,"psn":)", path.first_packet, R"(,"lid":)", path.lid,
              R"(,"gid":")", in_hex(gid), R"(","mtu":)", path.mtu_bytes, R"(,"ring_bytes":)",
              ours_.ring_bytes, R"(,"grh":)", *ours_.grh ? "true" : "false", R"(,"traffic_class":)",
              number_or_null(ours_.traffic_class), R"(,"service_level":)",
              number_or_null(ours_.service_level), "}"}));
}

RdmaSetUp::Offer RdmaSetUp::read_offer(const JsonObject& message) {
  Offer offer{};
  offer.path.number = message.number("qp", 0, kBits24Max);
  offer.path.first_packet = message.number("psn", 0, kBits24Max);
  offer.path.lid = message.number("lid", 0, UINT16_MAX);
  offer.path.mtu_bytes = power_of_two(message, "mtu", 256, 4096);
  const std::string gid = message.string("gid");
  if (gid.size() != 2 * sizeof offer.path.gid ||
      gid.find_first_not_of("0123456789abcdef") != gid.npos) {
    throw message.invalid({"`gid` must be 32 lower-case hex digits"});
  }
  for (size_t i = 0; i < sizeof offer.path.gid; ++i)
    offer.path.gid[i] = *parse_digits(gid.substr(2 * i, 2), 16);
  offer.ring_bytes =
      power_of_two(message, "ring_bytes", RdmaOptions::kRingBytesMin, RdmaOptions::kRingBytesMax);
  if (message.has("grh")) offer.grh = message.flag("grh");
  if (message.has("traffic_class")) offer.traffic_class = message.number("traffic_class", 0, 255);
  if (message.has("service_level")) offer.service_level = message.number("service_level", 0, 15);
  return offer;
}

void RdmaSetUp::connect(const Offer& theirs) {
  if (!ours_.path.lid != !theirs.path.lid) {
    throw Error(STEPWIRE_TRANSPORT_UNAVAILABLE,
                {"one side has chosen an InfiniBand port and the other RoCE; name ports of one "
                 "kind with ?device=NAME in the URLs"});
  }
  if (ours_.path.lid && *ours_.grh && !theirs.grh) {
    throw Error(STEPWIRE_TRANSPORT_UNAVAILABLE,
                {place_,
                 ", needs a global route header, which the peer's stepwire does not send on "
                 "InfiniBand; upgrade the peer"});
  }
  ring_bytes_ = std::min(ours_.ring_bytes, theirs.ring_bytes);
  Path path = theirs.path;
  path.mtu_bytes = std::min(path.mtu_bytes, ours_.path.mtu_bytes);
  // A queue pair drops packets whose header is not as it sends, so both sides must agree on this.
  path.needs_grh = *ours_.grh || theirs.grh.value_or(false);
  path.traffic_class = ours_.traffic_class.value_or(theirs.traffic_class.value_or(0));
  path.service_level = ours_.service_level.value_or(theirs.service_level.value_or(0));
  check(resources_.rings.queue.connect(path, ours_.path.first_packet), "find a route to the peer");
}

void RdmaSetUp::pin_and_send_ring() {
  check(resources_.rings.pin(ring_bytes_), "register memory");
  const ibv_mr& inbox = resources_.rings.inbox();
  resources_.lifeline.send_short(
      kRdmaRingOp, concat({R"({"address":)", reinterpret_cast<uintptr_t>(inbox.addr), R"(,"rkey":)",
                           inbox.rkey, "}"}));
}

bool RdmaSetUp::receive_ring() {
  auto body = receive(kRdmaRingOp);
  if (!body) return false;
  const JsonObject ring(std::move(*body), "Ring");
  resources_.rings.aim(ring.number("address", 0, UINT64_MAX), ring.number("rkey", 0, UINT32_MAX));
  return true;
}

// Whether a write has come. If none has, the epoll tells of the first, or of our own failing.
bool RdmaSetUp::has_heard() {
  RemoteRings& rings = resources_.rings;
  while (!rings.listen()) {
  }
  check(rings.ended(), "get a write through to the peer", resources_.explain(rings.ended()));
  return rings.has_heard();
}

// Says what a bare errno from verbs was about.
void RdmaSetUp::check(int cause, const char* action, const std::string& detail) const {
  if (!cause) return;
  blame_memlock(cause, ring_bytes_);
  const char* const remedy =
      cause == ENOMEM ? "free some memory, or some of the device's queues (`rdma resource`)"
                      : "check the fabric, or choose with ?device=NAME&gid_index=N";
  throw os_error(cause, {"RDMA cannot ", action, " on ", place_, ": ",
                         detail.empty() ? os_error(cause).message : detail, "; ", remedy});
}

}  // namespace stepwire
