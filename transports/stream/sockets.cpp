#include "transports/stream/sockets.hpp"

#include <poll.h>
#include <sys/socket.h>

#include <cerrno>

namespace stepwire {
namespace {

msghdr message_of(const iovec* buffers, int count) noexcept {
  msghdr message{};
  message.msg_iov = const_cast<iovec*>(buffers);
  message.msg_iovlen = count;
  return message;
}

ssize_t bytes_or_errno(ssize_t result) noexcept {
  if (result >= 0) return result;
  return errno == EAGAIN || errno == EINTR ? 0 : -errno;
}

}  // namespace

ssize_t SocketStream::read(const iovec* buffers, int count) {
  msghdr message = message_of(buffers, count);
  const ssize_t result = recvmsg(socket_.get(), &message, MSG_DONTWAIT);
  return result ? bytes_or_errno(result) : -ECONNRESET;
}

ssize_t SocketStream::write(const iovec* buffers, int count) {
  const msghdr message = message_of(buffers, count);
  return bytes_or_errno(sendmsg(socket_.get(), &message, MSG_DONTWAIT | MSG_NOSIGNAL));
}

int SocketStream::prepare_sleep(bool writing) { return writing ? POLLIN | POLLOUT : POLLIN; }

void SocketStream::close() {
  // A child that has yet to exec holds a copy of the socket, which would keep it open.
  if (socket_) shutdown(socket_.get(), SHUT_RDWR);
  socket_.close();
}

std::unique_ptr<Stream> SocketListener::accept() {
  const int accepted = accept4(socket_.get(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC);
  if (accepted < 0 && errno == EAGAIN) return nullptr;
  try {
    return wrap(Descriptor(accepted));
  } catch (const Error& failure) {
    // accept(2) reports a new connection's pending errors as its own, and the next may be sound.
    if (is_shortage(failure.cause)) throw;
    return nullptr;
  }
}

Descriptor new_socket(int family) {
  return Descriptor(socket(family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
}

bool is_shortage(int cause) noexcept {
  return cause == EMFILE || cause == ENFILE || cause == ENOBUFS || cause == ENOMEM;
}

uid_t unix_peer_user(int fd) {
  ucred peer{};
  socklen_t size = sizeof peer;
  checked(getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &peer, &size));
  return peer.uid;
}

Error cannot_listen(std::string_view url, const Error& cause, std::string_view if_busy) {
  if (cause.cause == EADDRINUSE) {
    return {STEPWIRE_ADDRESS_IN_USE, {url, " is in use; stop what listens there, or ", if_busy}};
  }
  return {STEPWIRE_CANNOT_LISTEN, {"cannot listen on ", url, ": ", cause.message}};
}

}  // namespace stepwire
