// The library's calls that throw, in a shape for Cython: each returns false with `*error` set.
// Cython's own `except +` has a catch-all, which attempt() explains why we cannot have.
#pragma once

#include "transports/endpoints.hpp"
#include "transports/hello/token.hpp"
#include "transports/messages/opening.hpp"
#include "transports/rpc/peer_user.hpp"
#include "transports/stream/sockets.hpp"

namespace stepwire::binding {

using OwnedLink = std::unique_ptr<Link>;

inline bool find_endpoint(Error* error, const std::string& url, std::unique_ptr<Endpoint>* found) {
  return attempt(error, [&] { *found = stepwire::find_endpoint(url); });
}
inline bool listen(Error* error, const Endpoint& endpoint, const std::string& advertise,
                   bool catch_sigbus, std::unique_ptr<StreamListener>* made) {
  return attempt(error, [&] { *made = endpoint.listen({advertise, catch_sigbus}); });
}
inline bool dial(Error* error, const Endpoint& endpoint, int64_t deadline, int segment,
                 OwnedLink* made) {
  return attempt(error,
                 [&] { *made = std::make_unique<Link>(endpoint.dial({deadline, segment})); });
}
inline bool accept_stream(Error* error, StreamListener* listener, OwnedLink* made) {
  return attempt(error, [&] {
    if (auto stream = listener->accept()) *made = std::make_unique<Link>(std::move(stream));
  });
}
inline bool adopt_socket(Error* error, int fd, OwnedLink* made) {
  return attempt(error, [&] {
    *made = std::make_unique<Link>(std::make_unique<SocketStream>(Descriptor(fd)));
  });
}

inline bool find_token(Error* error, const std::string* given, std::string* found) {
  return attempt(error, [&] {
    *found = stepwire::find_token(given ? std::optional<std::string_view>(*given) : std::nullopt);
  });
}
inline bool check_is_guarded(Error* error, const StreamListener& listener, const std::string& token,
                             bool insecure) {
  return attempt(error, [&] { stepwire::check_is_guarded(listener, token, insecure); });
}
// The next two leave `*user` as it is if the user cannot be told.
inline bool tcp_peer_user(Error* error, const TcpEnd& own, const TcpEnd& peer, int64_t* user) {
  return attempt(error, [&] {
    if (const auto found = stepwire::tcp_peer_user(own, peer)) *user = *found;
  });
}
inline bool socket_peer_user(Error* error, int fd, int64_t* user) {
  return attempt(error, [&] {
    sockaddr name{};
    socklen_t size = sizeof name;
    if (getsockname(fd, &name, &size)) return;
    if (name.sa_family == AF_UNIX) {
      // A socket pair has no name. Its other end is ours, and says nothing of who is behind it.
      if (size > sizeof name.sa_family) *user = unix_peer_user(fd);
    } else if (const auto found = stepwire::tcp_peer_user(fd)) {
      *user = *found;
    }
  });
}
inline bool say_hello(Error* error, Link* link, const std::string& token, uint64_t channel,
                      int64_t deadline, Welcome* welcome) {
  return attempt(error, [&] {
    *welcome = stepwire::say_hello(link, Service::kTables, token, channel, deadline);
  });
}
inline bool options_for_messages(Error* error, const std::string& token, bool insecure,
                                 uint64_t message_bytes, AcceptorOptions* options) {
  return attempt(
      error, [&] { *options = stepwire::options_for_messages(token, insecure, message_bytes); });
}
inline bool make_acceptor(Error* error, const std::vector<StreamListener*>& listeners,
                          const AcceptorOptions& options, std::unique_ptr<Acceptor>* made) {
  return attempt(error, [&] { *made = std::make_unique<Acceptor>(listeners, options); });
}
inline bool accept(Error* error, Acceptor* acceptor, size_t open_connections, OwnedLink* admitted) {
  return attempt(error, [&] { *admitted = acceptor->accept(open_connections); });
}

inline bool open_connection(Error* error, OwnedLink* link, const std::string& token,
                            int64_t deadline, std::unique_ptr<MessageLink>* made) {
  return attempt(error,
                 [&] { *made = stepwire::open_connection(std::move(*link), token, deadline); });
}
inline bool adopt_link(Error* error, OwnedLink* link, uint32_t message_bytes,
                       std::unique_ptr<MessageLink>* made) {
  return attempt(error,
                 [&] { *made = std::make_unique<MessageLink>(std::move(*link), message_bytes); });
}
inline bool post(Error* error, MessageLink* connection, const iovec* buffers, size_t count,
                 uint64_t* end) {
  return attempt(error, [&] { *end = connection->post(buffers, count); });
}
inline bool posted_bytes(Error* error, MessageLink* connection, uint64_t* end) {
  return attempt(error, [&] { *end = connection->posted_bytes(); });
}
inline bool wait_until_sent(Error* error, MessageLink* connection, uint64_t end, int64_t deadline,
                            int* is_sent) {
  return attempt(error, [&] { *is_sent = connection->wait_until_sent(end, deadline); });
}
inline bool wait_for_message(Error* error, MessageLink* connection, int64_t deadline, bool in_place,
                             int64_t* size, const char** lent) {
  return attempt(error, [&] {
    *size = connection->wait_for_message(deadline, in_place);
    if (in_place && *size >= 0) *lent = connection->borrow();
  });
}
inline bool claim(Error* error, MessageLink* connection, size_t size, int64_t deadline,
                  char** room) {
  return attempt(error, [&] { *room = connection->claim(size, deadline); });
}
inline bool post_claimed(Error* error, MessageLink* connection, bool is_wanted, uint64_t* end) {
  return attempt(error, [&] { *end = connection->post_claimed(is_wanted); });
}
inline bool receive_into(Error* error, MessageLink* connection, char* message, int64_t deadline,
                         int* is_whole) {
  return attempt(error, [&] { *is_whole = connection->receive_into(message, deadline); });
}
inline bool watch(Error* error, MessageLink* connection, int* fd) {
  return attempt(error, [&] { *fd = connection->fd(); });
}

}  // namespace stepwire::binding
