// Which user has the other end of a TCP connection. The kernel knows if that end is on this
// machine, in this network namespace, and still open.
#pragma once

#include <optional>

#include "transports/rpc/ip_address.hpp"

namespace stepwire {

struct TcpEnd {
  bool operator==(const TcpEnd&) const = default;

  IpAddress address;
  uint16_t port;
};

// Both return nothing if the user cannot be told. They throw an os_error() when the process is
// short of descriptors or memory.
std::optional<uid_t> tcp_peer_user(const TcpEnd& own, const TcpEnd& peer);
std::optional<uid_t> tcp_peer_user(int fd);

}  // namespace stepwire
