#include "transports/rdma/ports.hpp"

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <tuple>

namespace stepwire {
namespace {

using Ports = std::vector<const Port*>;

bool has_address(const Gid& gid, const std::optional<OwnAddress>& own) noexcept {
  if (!own) return false;
  if (gid.kind != GidKind::kInfiniband) return gid.address == own->ip;
  return own->guid && !std::memcmp(gid.address.s6_addr + 8, &*own->guid, sizeof *own->guid);
}

bool all_down(const Ports& ports) noexcept {
  return !ports.empty() &&
         std::none_of(ports.begin(), ports.end(), [](auto* port) { return port->active; });
}

// A lower rank is better. RoCE v1 and link-local addresses cross no router.
auto rank_of(const Gid& gid, const std::optional<OwnAddress>& own) noexcept {
  const bool is_roce = gid.kind != GidKind::kInfiniband, wants_ipv4 = !own || own->ip.is_ipv4();
  return std::tuple(!has_address(gid, own), gid.kind == GidKind::kRoceV1,
                    is_roce && gid.address.is_link_local(),
                    is_roce && gid.address.is_ipv4() != wants_ipv4, gid.index);
}

void append_item(std::string* list, std::string_view separator, std::string_view item) {
  list->append(list->empty() ? "" : separator).append(item);
}

// Returns the URL's own words for what it asks for, which may be nothing.
std::string describe(const WantedPort& wanted) {
  std::string asked;
  if (wanted.device) append_item(&asked, "&", "device=" + *wanted.device);
  if (wanted.port) append_item(&asked, "&", concat({"port=", *wanted.port}));
  if (wanted.gid_index) append_item(&asked, "&", concat({"gid_index=", *wanted.gid_index}));
  return asked;
}

Error nothing_fits(const Hardware& hardware, const Ports& allowed,
                   const std::optional<OwnAddress>& own, const WantedPort& wanted) {
  std::string known, passed_over, remedies;
  bool may_come_back = all_down(allowed);
  for (const Port& port : hardware.ports) append_item(&known, "; ", port.describe());
  for (const UnusableDevice& each : hardware.unusable) {
    append_item(&known, "; ", each.describe());
    if (wanted.device.value_or(each.device) != each.device) continue;
    append_item(&passed_over, "; ", each.describe());
    if (remedies.find(each.remedy()) == remedies.npos) append_item(&remedies, ". ", each.remedy());
    may_come_back |= each.has_worked;  // The device may be in the middle of a reset.
  }
  if (may_come_back) return os_error(ENETDOWN, {"no RDMA port that fits is up. There is ", known});
  if (!passed_over.empty() && allowed.empty()) {
    return {STEPWIRE_TRANSPORT_UNAVAILABLE,
            {"no RDMA device can be used: ", passed_over, ". ", remedies}};
  }
  if (known.empty()) {
    return {STEPWIRE_TRANSPORT_UNAVAILABLE,
            {"there is no RDMA device that this process can open. Check `ibv_devinfo`: install the "
             "drivers (apt install ibverbs-providers), give a container /dev/infiniband, add "
             "soft-RoCE (rdma link add rxe0 type rxe netdev eth0), or use tcp://"}};
  }
  std::string asked = describe(wanted);
  if (asked.empty()) asked = own ? "the address " + own->ip.text() : "any address";
  return {
      STEPWIRE_TRANSPORT_UNAVAILABLE,
      {"no RDMA port fits ", asked, ". There is ", known,
       ". Use one of these addresses, or choose in the URL with ?device=NAME&port=N&gid_index=N"}};
}

}  // namespace

bool Gid::crosses_routers() const noexcept {
  return kind == GidKind::kInfiniband || (kind == GidKind::kRoceV2 && !address.is_link_local());
}

std::string Gid::describe() const {
  constexpr const char* kKinds[] = {"InfiniBand", "RoCE v1", "RoCE v2"};
  return concat({index, " is ", address.text(), " (", kKinds[static_cast<int>(kind)], ")"});
}

std::string Port::describe() const {
  std::string entries;
  for (const Gid& gid : gids) append_item(&entries, ", ", gid.describe());
  return concat({device, " port ", number, active ? "" : " (down)", ": GID ",
                 gids.empty() ? "table is empty" : entries});
}

const char* UnusableDevice::remedy() const noexcept {
  if (!cause) return "rdma:// needs RoCE or InfiniBand, so use tcp:// on this device's network";
  if (cause == ENOMEM)
    return "Free some memory, or end processes that hold its contexts (`rdma resource`)";
  return "Check `ibv_devinfo` and `dmesg`, and give a container /dev/infiniband";
}

PortChoice choose_port(const Hardware& hardware, const std::optional<OwnAddress>& own,
                       const WantedPort& wanted) {
  Ports allowed, with_address;
  for (const Port& port : hardware.ports) {
    if (wanted.device.value_or(port.device) != port.device ||
        wanted.port.value_or(port.number) != port.number)
      continue;
    allowed.push_back(&port);
    if (std::any_of(port.gids.begin(), port.gids.end(),
                    [&](auto& gid) { return has_address(gid, own); })) {
      with_address.push_back(&port);
    }
  }
  // The ports that have the address are waited for, since another could be on another network.
  if (all_down(with_address)) allowed = with_address;
  // For the same reason, a guess among Ethernet ports needs the user's word.
  const bool may_guess = !own || wanted.device || wanted.port || wanted.gid_index;
  std::optional<PortChoice> best;
  for (const Port* port : allowed) {
    for (const Gid& gid : port->gids) {
      if (!port->active || wanted.gid_index.value_or(gid.index) != gid.index) continue;
      if (IN6_IS_ADDR_UNSPECIFIED(&gid.address)) continue;
      if (!may_guess && !has_address(gid, own) && gid.kind != GidKind::kInfiniband) continue;
      if (!best || rank_of(gid, own) < rank_of(best->gid, own)) best = {*port, gid};
    }
  }
  if (!best) throw nothing_fits(hardware, allowed, own, wanted);
  return *best;
}

}  // namespace stepwire
