#pragma once

#include <netinet/in.h>

#include <string>

namespace stepwire {

// An IPv6 address, or an IPv4 address that is mapped into one.
struct IpAddress : in6_addr {
  static IpAddress of(const sockaddr& address) noexcept;
  // The address of this side of a socket.
  static IpAddress of_socket(int fd);

  bool operator==(const IpAddress& other) const noexcept {
    return IN6_ARE_ADDR_EQUAL(this, &other);
  }
  bool is_ipv4() const noexcept { return IN6_IS_ADDR_V4MAPPED(this); }
  bool is_unspecified() const noexcept;
  bool is_loopback() const noexcept;
  bool is_link_local() const noexcept;
  std::string text() const;
};

}  // namespace stepwire
