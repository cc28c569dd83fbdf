#include "transports/rpc/ip_address.hpp"

#include <arpa/inet.h>

#include "api/error.hpp"

namespace stepwire {

IpAddress IpAddress::of(const sockaddr& address) noexcept {
  if (address.sa_family == AF_INET6)
    return {reinterpret_cast<const sockaddr_in6&>(address).sin6_addr};
  IpAddress mapped{};
  if (address.sa_family != AF_INET) return mapped;
  mapped.s6_addr16[5] = 0xffff;
  mapped.s6_addr32[3] = reinterpret_cast<const sockaddr_in&>(address).sin_addr.s_addr;
  return mapped;
}

IpAddress IpAddress::of_socket(int fd) {
  sockaddr_in6 own{};
  socklen_t size = sizeof own;
  checked(getsockname(fd, reinterpret_cast<sockaddr*>(&own), &size));
  return of(reinterpret_cast<sockaddr&>(own));
}

bool IpAddress::is_unspecified() const noexcept {
  return is_ipv4() ? !s6_addr32[3] : IN6_IS_ADDR_UNSPECIFIED(this);
}

bool IpAddress::is_loopback() const noexcept {
  return is_ipv4() ? s6_addr[12] == 127 : IN6_IS_ADDR_LOOPBACK(this);
}

bool IpAddress::is_link_local() const noexcept {
  return is_ipv4() ? s6_addr[12] == 169 && s6_addr[13] == 254 : IN6_IS_ADDR_LINKLOCAL(this);
}

std::string IpAddress::text() const {
  char text[INET6_ADDRSTRLEN];
  return inet_ntop(is_ipv4() ? AF_INET : AF_INET6, is_ipv4() ? s6_addr + 12 : s6_addr, text,
                   sizeof text);
}

}  // namespace stepwire
