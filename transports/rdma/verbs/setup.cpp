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
// A hardware driver pins no more than this for a connection's queues.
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

void check_power_of_two(const char* field, uint32_t value, uint32_t low, uint32_t high) {
  check_range(field, value, low, high);
  if (!std::has_single_bit(value))
    throw Error(STEPWIRE_BAD_FRAME, {"the peer's `", field, "` must be a power of two"});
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
    resources_.lifeline.send_struct(kRdmaOfferOp, ours_);
    stage_ = Stage::kAwaitOffer;
  }
  if (stage_ == Stage::kAwaitOffer) {
    const auto theirs = receive_offer(Side::kServer);
    if (!theirs) return false;
    connect(*theirs);
    pin_and_send_ring();
    resources_.rings.knock();
    stage_ = Stage::kAwaitRing;
  }
  if (receive_ring()) return true;
  has_heard();  // The call throws if the knock has failed.
  return false;
}

bool RdmaSetUp::answer() {
  if (stage_ == Stage::kStart) {
    const auto theirs = receive_offer(Side::kClient);
    if (!theirs) return false;
    open();
    connect(*theirs);
    resources_.lifeline.send_struct(kRdmaOfferOp, ours_);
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

// Returns the frame that is expected, or a refusal, once it has all come.
std::optional<ShortFrame> RdmaSetUp::receive(uint16_t expected_op) {
  std::optional<ShortFrame> frame = resources_.lifeline.receive_short();
  if (!frame) return std::nullopt;
  if (frame->status == STEPWIRE_UNREACHABLE) throw os_error(ENETDOWN, {frame->body});
  if (frame->status == STEPWIRE_BAD_FRAME || (!frame->status && frame->op != expected_op))
    throw Error(STEPWIRE_BAD_FRAME, {"only one side speaks rdma://; check the URL's scheme"});
  return frame;
}

std::optional<RdmaSetUp::Offer> RdmaSetUp::receive_offer(Side sender) {
  const auto first = receive(kRdmaOfferOp);
  if (!first) return std::nullopt;
  check_version(*first, sender);
  const auto offer = first->read<Offer>("offer");
  check_range("qp", offer.qp, 0, kBits24Max);
  check_range("psn", offer.psn, 0, kBits24Max);
  check_power_of_two("mtu", offer.mtu, 256, 4096);
  check_power_of_two("ring_bytes", offer.ring_bytes, RdmaOptions::kRingBytesMin,
                     RdmaOptions::kRingBytesMax);
  check_range("grh", offer.grh, 0, 1);
  if (offer.traffic_class != kUnset) check_range("traffic_class", offer.traffic_class, 0, 255);
  if (offer.service_level != kUnset) check_range("service_level", offer.service_level, 0, 15);
  return offer;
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

  ours_.qp = queue.number();
  random_bytes(3).copy(reinterpret_cast<char*>(&ours_.psn), 3);
  ours_.mtu = port.mtu_bytes;
  ours_.ring_bytes = options_.ring_bytes;
  std::memcpy(ours_.gid, choice.gid.address.s6_addr, sizeof ours_.gid);
  ours_.lid = port.lid;
  ours_.grh = port.needs_grh;
  ours_.traffic_class = options_.traffic_class.value_or(kUnset);
  ours_.service_level = options_.service_level.value_or(kUnset);
}

void RdmaSetUp::connect(const Offer& theirs) {
  if (!ours_.lid != !theirs.lid) {
    throw Error(STEPWIRE_TRANSPORT_UNAVAILABLE,
                {"one side has chosen an InfiniBand port and the other RoCE; name ports of one "
                 "kind with ?device=NAME in the URLs"});
  }
  ring_bytes_ = std::min(ours_.ring_bytes, theirs.ring_bytes);
  Path path{};
  path.number = theirs.qp;
  path.first_packet = theirs.psn;
  path.mtu_bytes = std::min(ours_.mtu, theirs.mtu);
  path.lid = theirs.lid;
  std::memcpy(path.gid, theirs.gid, sizeof path.gid);
  // A queue pair drops packets whose header is not as it sends, so both sides must agree on this.
  path.needs_grh = ours_.grh || theirs.grh;
  const auto or_zero = [](uint16_t offered) { return offered == kUnset ? 0 : offered; };
  path.traffic_class = options_.traffic_class.value_or(or_zero(theirs.traffic_class));
  path.service_level = options_.service_level.value_or(or_zero(theirs.service_level));
  check(resources_.rings.queue.connect(path, ours_.psn), "find a route to the peer");
}

void RdmaSetUp::pin_and_send_ring() {
  check(resources_.rings.pin(ring_bytes_), "register memory");
  const ibv_mr& inbox = resources_.rings.inbox();
  resources_.lifeline.send_struct(kRdmaRingOp,
                                  RingAddress{reinterpret_cast<uintptr_t>(inbox.addr), inbox.rkey});
}

bool RdmaSetUp::receive_ring() {
  const auto frame = receive(kRdmaRingOp);
  if (!frame) return false;
  const auto ring = frame->read<RingAddress>("ring");
  resources_.rings.aim(ring.address, ring.rkey);
  return true;
}

// Returns whether a write has come. If none has, the epoll tells of the first, or of ours failing.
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
