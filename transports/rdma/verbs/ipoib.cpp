#include "transports/rdma/verbs/ipoib.hpp"

#include <ifaddrs.h>
#include <net/if_arp.h>
#include <netinet/in.h>
#include <netpacket/packet.h>

#include <cstddef>
#include <cstring>
#include <memory>
#include <string_view>

namespace stepwire {
namespace {

// An IPoIB hardware address is 4 bytes of queue pair, then the port's GID, which ends in its GUID.
constexpr size_t kHardwareBytes = 20;

}  // namespace

std::optional<uint64_t> find_port_guid(const IpAddress& address) noexcept {
  ifaddrs* first;
  if (getifaddrs(&first)) return std::nullopt;
  const std::unique_ptr<ifaddrs, void (*)(ifaddrs*)> list(first, freeifaddrs);
  std::string_view name;
  for (const ifaddrs* each = first; each; each = each->ifa_next) {
    if (each->ifa_addr && IpAddress::of(*each->ifa_addr) == address) name = each->ifa_name;
  }
  name = name.substr(0, name.find(':'));  // An alias such as ib0:1 belongs to ib0.
  for (const ifaddrs* each = first; each; each = each->ifa_next) {
    if (!each->ifa_addr || each->ifa_addr->sa_family != AF_PACKET || each->ifa_name != name)
      continue;
    const auto* link = reinterpret_cast<const sockaddr_ll*>(each->ifa_addr);
    if (link->sll_hatype != ARPHRD_INFINIBAND || link->sll_halen != kHardwareBytes)
      return std::nullopt;
    // getifaddrs() leaves room past the 8 bytes that sockaddr_ll declares.
    const char* hardware = reinterpret_cast<const char*>(link) + offsetof(sockaddr_ll, sll_addr);
    uint64_t guid;
    std::memcpy(&guid, hardware + kHardwareBytes - sizeof guid, sizeof guid);
    return guid;
  }
  return std::nullopt;
}

}  // namespace stepwire
