#include "transports/rpc/peer_user.hpp"

#include <linux/inet_diag.h>
#include <linux/netlink.h>
#include <linux/sock_diag.h>
#include <netinet/tcp.h>

#include <cerrno>
#include <cstdio>
#include <cstring>

#include "transports/stream/sockets.hpp"

namespace stepwire {
namespace {

constexpr uint32_t kLoopbackInterface = 1;

// What the kernel says of one socket.
struct Entry {
  unsigned state, user;
  unsigned long inode;
};

using File = std::unique_ptr<FILE, int (*)(FILE*)>;

File open_if_there(const char* path) {
  File file(std::fopen(path, "re"), std::fclose);
  if (!file && is_shortage(errno)) throw os_error(errno);
  return file;
}

void copy_address(const IpAddress& address, uint32_t* words) noexcept {
  if (address.is_ipv4()) {
    words[0] = address.s6_addr32[3];
  } else {
    std::memcpy(words, &address, sizeof address);
  }
}

// A question about IPv4 also finds an IPv6 socket that has the mapped addresses.
std::optional<Entry> ask_netlink(const TcpEnd& local, const TcpEnd& remote) {
  const int made = socket(AF_NETLINK, SOCK_DGRAM | SOCK_CLOEXEC, NETLINK_SOCK_DIAG);
  if (made < 0) return std::nullopt;
  const Descriptor netlink(made);
  struct {
    nlmsghdr header;
    inet_diag_req_v2 body;
  } request{{sizeof request, SOCK_DIAG_BY_FAMILY, NLM_F_REQUEST, 0, 0}, {}};
  request.body.sdiag_family = local.address.is_ipv4() ? AF_INET : AF_INET6;
  request.body.sdiag_protocol = IPPROTO_TCP;
  inet_diag_sockid& id = request.body.id;
  id.idiag_sport = htons(local.port);
  id.idiag_dport = htons(remote.port);
  copy_address(local.address, id.idiag_src);
  copy_address(remote.address, id.idiag_dst);
  id.idiag_if = kLoopbackInterface;
  id.idiag_cookie[0] = id.idiag_cookie[1] = INET_DIAG_NOCOOKIE;
  struct {
    nlmsghdr header;
    inet_diag_msg body;
  } reply{};
  // The kernel answers within send(). The attributes that follow the body are cut off.
  if (send(made, &request, sizeof request, 0) != sizeof request ||
      recv(made, &reply, sizeof reply, MSG_DONTWAIT) != sizeof reply ||
      reply.header.nlmsg_type != SOCK_DIAG_BY_FAMILY) {
    return std::nullopt;
  }
  return Entry{reply.body.idiag_state, reply.body.idiag_uid, reply.body.idiag_inode};
}

// /proc/net prints an address as one or four words, in the machine's byte order.
IpAddress parse_address(const char* hex) noexcept {
  IpAddress address{};
  uint32_t* const words = address.s6_addr32;
  if (std::sscanf(hex, "%8x%8x%8x%8x", words, words + 1, words + 2, words + 3) == 1) {
    words[3] = std::exchange(words[0], 0);
    address.s6_addr16[5] = 0xffff;
  }
  return address;
}

// This reads a line for every socket, so it is only for the sandboxes and kernels that have no
// sock_diag. Those give the same error as for a socket that is not there.
std::optional<Entry> search_proc(const TcpEnd& local, const TcpEnd& remote) {
  for (const char* path : {"/proc/net/tcp", "/proc/net/tcp6"}) {
    const File file = open_if_there(path);
    char line[512], from[33], to[33];
    while (file && std::fgets(line, sizeof line, file.get())) {
      uint16_t from_port, to_port;
      Entry entry;
      if (std::sscanf(line, "%*s %32[0-9A-F]:%hx %32[0-9A-F]:%hx %x %*s %*s %*s %u %*s %lu", from,
                      &from_port, to, &to_port, &entry.state, &entry.user, &entry.inode) == 7 &&
          local == TcpEnd{parse_address(from), from_port} &&
          remote == TcpEnd{parse_address(to), to_port}) {
        return entry;
      }
    }
  }
  return std::nullopt;
}

// A socket that its process has closed has no inode, and may be reported as root's. One that has
// gone altogether is answered for by whatever listens on its port.
bool is_open_connection(const Entry& entry) noexcept {
  return entry.inode && (entry.state == TCP_ESTABLISHED || entry.state == TCP_FIN_WAIT1 ||
                         entry.state == TCP_FIN_WAIT2);
}

// A user namespace shows all the users that it does not map as one, which is `nobody` by default.
bool may_be_unmapped(uid_t user) {
  unsigned overflow = 0, mapped = 0;
  const File setting = open_if_there("/proc/sys/kernel/overflowuid");
  if (!setting || std::fscanf(setting.get(), "%u", &overflow) != 1) overflow = 65534;
  if (user != overflow) return false;
  const File map = open_if_there("/proc/self/uid_map");
  return map && (std::fscanf(map.get(), "%*u %*u %u", &mapped) != 1 || mapped != UINT32_MAX);
}

std::optional<TcpEnd> end_of(int fd, decltype(getsockname) ask) noexcept {
  sockaddr_in6 name{};
  socklen_t size = sizeof name;
  sockaddr* const any = reinterpret_cast<sockaddr*>(&name);
  if (ask(fd, any, &size) || (name.sin6_family != AF_INET && name.sin6_family != AF_INET6))
    return std::nullopt;
  return TcpEnd{IpAddress::of(*any), ntohs(name.sin6_port)};
}

}  // namespace

std::optional<uid_t> tcp_peer_user(const TcpEnd& own, const TcpEnd& peer) {
  if (own.address.is_ipv4() != peer.address.is_ipv4()) return std::nullopt;
  std::optional<Entry> entry = ask_netlink(peer, own);
  if (!entry) entry = search_proc(peer, own);
  if (!entry || !is_open_connection(*entry) || may_be_unmapped(entry->user)) return std::nullopt;
  return entry->user;
}

std::optional<uid_t> tcp_peer_user(int fd) {
  const std::optional<TcpEnd> own = end_of(fd, getsockname), peer = end_of(fd, getpeername);
  if (!own || !peer) return std::nullopt;
  const std::optional<uid_t> user = tcp_peer_user(*own, *peer);
  // If the peer has reset the connection meanwhile, another user's may have the same two ends.
  return end_of(fd, getpeername) ? user : std::nullopt;
}

}  // namespace stepwire
