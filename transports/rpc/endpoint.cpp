#include "transports/rpc/endpoint.hpp"

#include <linux/sockios.h>
#include <netdb.h>
#include <netinet/tcp.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include <cerrno>
#include <climits>
#include <cstring>

#include "os/clock.hpp"
#include "os/polling.hpp"
#include "transports/rpc/peer_user.hpp"

namespace stepwire {
namespace {

// Keepalive does not run while data is unacknowledged. A server always reads, so a client can give
// up on such a connection and dial again.
constexpr int kUnacknowledgedMsMax = 30'000;
// Each address gets this long to answer, however little time is left.
constexpr int64_t kAttemptNsMin = 10 * kMillisecondNs;

using Addresses = std::unique_ptr<addrinfo, void (*)(addrinfo*)>;

Addresses resolve(const std::string& host, uint16_t port) {
  addrinfo wanted{}, *found = nullptr;
  wanted.ai_socktype = SOCK_STREAM;
  const int failure = getaddrinfo(host.c_str(), concat({port}).c_str(), &wanted, &found);
  if (failure == EAI_SYSTEM && errno) throw os_error(errno);
  if (failure) throw os_error(EHOSTUNREACH, {gai_strerror(failure)});
  return {found, freeaddrinfo};
}

void set_option(const Descriptor& socket, int level, int name, int value) {
  checked(setsockopt(socket.get(), level, name, &value, sizeof value));
}

// The family, port and address lie at the same places in both kinds of socket address.
sockaddr_in6 name_of(const Descriptor& socket, decltype(getsockname) ask) {
  sockaddr_in6 name{};
  socklen_t size = sizeof name;
  checked(ask(socket.get(), reinterpret_cast<sockaddr*>(&name), &size));
  return name;
}

class TcpStream : public SocketStream {
 public:
  using SocketStream::SocketStream;

  // Input that is unread at the close, or comes after it, resets the connection. A reset discards
  // whatever the peer has yet to acknowledge.
  void drain(int64_t deadline) override {
    char discarded[16 << 10];
    const iovec buffer{discarded, sizeof discarded};
    int unread = 0, unacknowledged = 0;
    ioctl(fd(), SIOCINQ, &unread);
    for (ssize_t size; (size = read(&buffer, 1)) >= 0;) {
      if (size && (unread -= size) > 0) continue;
      unread = 0;
      if (ioctl(fd(), SIOCOUTQ, &unacknowledged) || !unacknowledged || now_ns() >= deadline) return;
      // An acknowledgement is not an event that poll() reports.
      poll_until(fd(), POLLIN, std::min(deadline, now_ns() + kMillisecondNs));
    }
  }

  std::optional<uid_t> peer_user() override { return tcp_peer_user(fd()); }

  void allow_slow_reader() override {
    const int no_limit = 0;
    checked(setsockopt(fd(), IPPROTO_TCP, TCP_USER_TIMEOUT, &no_limit, sizeof no_limit));
  }
};

std::unique_ptr<Stream> tcp_stream(Descriptor connected) {
  set_option(connected, IPPROTO_TCP, TCP_NODELAY, 1);
  // A peer whose machine has gone sends no reset. Probes notice it in about half a minute.
  set_option(connected, SOL_SOCKET, SO_KEEPALIVE, 1);
  set_option(connected, IPPROTO_TCP, TCP_KEEPIDLE, 10);
  set_option(connected, IPPROTO_TCP, TCP_KEEPINTVL, 5);
  set_option(connected, IPPROTO_TCP, TCP_KEEPCNT, 4);
  const sockaddr_in6 peer = name_of(connected, getpeername);
  if (IpAddress::of(reinterpret_cast<const sockaddr&>(peer)).is_loopback()) {
    // With no network in between, pacing only delays. A sandbox that emulates Linux may refuse
    // reno, which costs nothing but speed.
    setsockopt(connected.get(), IPPROTO_TCP, TCP_CONGESTION, "reno", 4);
  }
  return std::make_unique<TcpStream>(std::move(connected));
}

std::unique_ptr<Stream> connect_to(const addrinfo& address, int64_t deadline) {
  Descriptor socket = new_socket(address.ai_family);
  deadline = std::max(deadline, now_ns() + kAttemptNsMin);
  if (connect(socket.get(), address.ai_addr, address.ai_addrlen) && errno != EINPROGRESS) {
    throw os_error(errno);
  }
  while (!poll_until(socket.get(), POLLOUT, deadline)) {
    if (now_ns() >= deadline) throw os_error(ETIMEDOUT);
  }
  int cause = 0;
  socklen_t size = sizeof cause;
  checked(getsockopt(socket.get(), SOL_SOCKET, SO_ERROR, &cause, &size));
  if (cause) throw os_error(cause);
  // Dialling a free port of this machine again and again can connect a socket to itself.
  const sockaddr_in6 own = name_of(socket, getsockname), peer = name_of(socket, getpeername);
  if (!std::memcmp(&own, &peer, sizeof own))
    throw os_error(ECONNREFUSED, {"nothing listens there"});
  set_option(socket, IPPROTO_TCP, TCP_USER_TIMEOUT, kUnacknowledgedMsMax);
  return tcp_stream(std::move(socket));
}

class TcpListener : public SocketListener {
  using SocketListener::SocketListener;
  std::unique_ptr<Stream> wrap(Descriptor accepted) override {
    return tcp_stream(std::move(accepted));
  }
};

Descriptor bind_and_listen(const addrinfo& address) {
  Descriptor socket = new_socket(address.ai_family);
  set_option(socket, SOL_SOCKET, SO_REUSEADDR, 1);
  if (address.ai_family == AF_INET6) {
    // A listener on [::] takes IPv4 as well.
    set_option(socket, IPPROTO_IPV6, IPV6_V6ONLY,
               !IpAddress::of(*address.ai_addr).is_unspecified());
  }
  checked(bind(socket.get(), address.ai_addr, address.ai_addrlen));
  checked(::listen(socket.get(), SOMAXCONN));
  return socket;
}

std::string own_host_name() {
  char name[HOST_NAME_MAX + 1] = "";
  checked(gethostname(name, HOST_NAME_MAX));
  return name;
}

// The resolver would refuse such a name with a message that helps nobody.
bool is_host_name(std::string_view name) noexcept {
  constexpr size_t kLabelBytesMax = 63;
  size_t label_bytes = 0;
  for (const char c : name) {
    if (static_cast<uint8_t>(c) <= ' ' || c == ':' || c == '[' || c == ']') return false;
    if (c == '.' ? !std::exchange(label_bytes, 0) : ++label_bytes > kLabelBytesMax) return false;
  }
  return !name.empty();
}

}  // namespace

TcpEndpoint::TcpEndpoint(std::string_view url)
    : TcpEndpoint(Url(
          url, "tcp://HOST:PORT, with a port up to 65535 and an IPv6 address in brackets", {})) {}

TcpEndpoint::TcpEndpoint(Url url) : url_(std::move(url)) {
  const std::string_view authority = url_.authority();
  const size_t colon = authority.rfind(':');
  const std::string_view host = authority.substr(0, colon);
  const auto port =
      colon == authority.npos ? std::nullopt : parse_digits(authority.substr(colon + 1));
  const bool in_brackets =
      host.starts_with('[') && host.ends_with(']') && host.find(':') != host.npos;
  if (!port || *port > UINT16_MAX || !(in_brackets || is_host_name(host))) throw url_.malformed();
  host_ = in_brackets ? std::string(host.substr(1, host.size() - 2)) : lower_case(host);
  port_ = *port;
}

std::unique_ptr<StreamListener> TcpEndpoint::listen(const ListenOptions& options) const {
  Descriptor socket;
  try {
    socket = bind_and_listen(*resolve(host_, port_));
  } catch (const Error& cause) {
    throw cannot_listen(url_.text(), cause, "choose another port (0 picks one)");
  }
  const IpAddress bound = IpAddress::of_socket(socket.get());
  const uint16_t port = ntohs(name_of(socket, getsockname).sin6_port);
  std::string host = options.advertise;
  if (host.empty()) host = bound.is_unspecified() ? own_host_name() : host_;
  if (host.find(':') != host.npos && !host.starts_with('[')) host = "[" + host + "]";

  auto listener = std::make_unique<TcpListener>(std::move(socket));
  listener->url = concat({"tcp://", host, ":", port});
  listener->is_private = bound.is_loopback();
  return listener;
}

void TcpEndpoint::check_can_dial() const {
  if (port_) return;
  throw Error(STEPWIRE_BAD_ARGUMENT,
              {"cannot dial ", in_quotes(url_.text()),
               ": take the real port from server.urls, or the listener's url"});
}

std::unique_ptr<Stream> TcpEndpoint::dial(const DialOptions& options) const {
  check_can_dial();
  const Addresses addresses = resolve(host_, port_);
  int64_t count = 0;
  for (const addrinfo* each = addresses.get(); each; each = each->ai_next) ++count;
  // The addresses share the time, or a silent one would leave none for the next.
  const int64_t each_ns = (options.deadline - now_ns()) / count;
  const addrinfo* address = addresses.get();
  for (; address->ai_next; address = address->ai_next) {
    try {
      return connect_to(*address, now_ns() + each_ns);
    } catch (const Error&) {
      continue;  // The last address's failure is the one that is reported.
    }
  }
  return connect_to(*address, options.deadline);
}

}  // namespace stepwire
