// The messages of <stepwire/stepwire.h>.
#include "api/c_calls.hpp"
#include "os/clock.hpp"
#include "transports/endpoints.hpp"
#include "transports/hello/token.hpp"
#include "transports/messages/opening.hpp"

using namespace stepwire;

struct stepwire_listener {
  std::unique_ptr<StreamListener> streams;
  std::unique_ptr<Acceptor> acceptor;
  uint32_t message_bytes_max;
  std::mutex accepting;
  Origin origin;
};

struct stepwire_connection {
  std::unique_ptr<MessageLink> connection;
  Array<char> message;
  std::mutex receiving;
};

namespace {

constexpr int64_t kDialPauseNsMin = 5 * kMillisecondNs, kDialPauseNsMax = 250 * kMillisecondNs;
// A dial with less time than this still gets this long, so that its one attempt can succeed.
constexpr int64_t kDialNsMin = 200 * kMillisecondNs;
// A receive frees a buffer beyond this size when its message needs under a quarter of it.
constexpr size_t kKeptMessageBytes = 64 << 20;

std::string token_from(const char* given) {
  return find_token(given ? std::optional<std::string_view>(given) : std::nullopt);
}

// Clears a result, so that a caller who misses the failure does not use what lay there before.
template <class T>
T& cleared(T* result, const char* name) {
  return *required(result, name) = T{};
}

MessageLink& connection_of(stepwire_connection* handle) {
  return *required(handle, "connection")->connection;
}

Status finish_send(MessageLink& connection, uint64_t end, const Deadline& deadline, double seconds,
                   stepwire_error* error) {
  Error failure;
  bool is_sent = false;
  const bool is_open =
      attempt(&failure, [&] { is_sent = connection.wait_until_sent(end, deadline); });
  if (is_sent) return STEPWIRE_OK;
  connection.stop_borrowing();
  return report(is_open ? connection.not_sent(seconds) : failure, error);
}

Status receive(stepwire_connection* handle, double seconds, bool in_place, void** message,
               size_t* size, stepwire_error* error) {
  cleared(message, "message");
  cleared(size, "size");
  MessageLink& connection = connection_of(handle);
  const Deadline deadline = Deadline::after(seconds);
  connection.origin.check("connection");
  const std::unique_lock only_receiver(handle->receiving, std::try_to_lock);
  if (!only_receiver) {
    throw Error(STEPWIRE_UNSUPPORTED,
                {"another thread is receiving on this connection; let one receive at a time"});
  }
  const int64_t length = connection.wait_for_message(deadline, in_place);
  if (length < 0) return report(MessageLink::not_received(seconds), error);
  char* found = in_place ? const_cast<char*>(connection.borrow()) : nullptr;
  if (!found) {
    // A message that is half received keeps its buffer, since its length is the same next time.
    Array<char>& buffer = handle->message;
    if (buffer.capacity() > std::max<size_t>(kKeptMessageBytes, 4 * length)) buffer.release();
    if (!buffer.reserve(length)) throw std::bad_alloc();
    if (!connection.receive_into(found = buffer.data(), deadline))
      return report(MessageLink::not_received(seconds), error);
  }
  *message = found;
  *size = length;
  return STEPWIRE_OK;
}

}  // namespace

stepwire_status stepwire_listen(const char* url, const stepwire_listen_options* given,
                                stepwire_listener** listener, stepwire_error* error) {
  return c_call(error, [&] {
    stepwire_listener*& result = cleared(listener, "listener");
    const stepwire_listen_options options = read_options(given);
    AcceptorOptions accepting =
        options_for_messages(token_from(options.token), options.insecure, options.message_bytes);
    auto made = std::make_unique<stepwire_listener>();
    made->streams =
        find_endpoint(required(url, "url"))
            ->listen({options.advertise ? options.advertise : "", options.catch_sigbus != 0});
    check_is_guarded(*made->streams, accepting.token, options.insecure);
    made->message_bytes_max = accepting.welcome.frame_bytes;
    made->acceptor =
        std::make_unique<Acceptor>(std::vector{made->streams.get()}, std::move(accepting));
    result = made.release();
  });
}

const char* stepwire_listener_url(const stepwire_listener* listener) {
  return listener ? listener->streams->url.c_str() : nullptr;
}

int stepwire_listener_fd(const stepwire_listener* listener) {
  return listener ? listener->acceptor->fd() : -1;
}

stepwire_status stepwire_accept(stepwire_listener* listener, double seconds,
                                stepwire_connection** connection, stepwire_error* error) {
  return c_call(error, [&] {
    stepwire_connection*& result = cleared(connection, "connection");
    required(listener, "listener")->origin.check("listener");
    const int64_t deadline = deadline_after(seconds);
    std::unique_ptr<Link> link;
    do {
      poll_until(listener->acceptor->fd(), POLLIN, deadline);
      const std::lock_guard lock(listener->accepting);
      // The host counts its own connections, so only the limit on descriptors applies.
      link = listener->acceptor->accept(0);
    } while (!link && now_ns() < deadline);
    if (!link) throw not_accepted(listener->streams->url, seconds);
    auto made = std::make_unique<MessageLink>(std::move(link), listener->message_bytes_max);
    result = new stepwire_connection{std::move(made), {}, {}};
  });
}

void stepwire_listener_close(stepwire_listener* listener) {
  // In a forked child the descriptors are gone already, and the rest may be in mid-change.
  if (listener && !listener->origin.is_inherited()) delete listener;
}

stepwire_status stepwire_dial(const char* url, const stepwire_dial_options* given, double seconds,
                              stepwire_connection** connection, stepwire_error* error) {
  return c_call(error, [&] {
    stepwire_connection*& result = cleared(connection, "connection");
    const int64_t deadline = deadline_after(seconds);
    const int64_t attempts_end = std::max(deadline, now_ns() + kDialNsMin);
    const std::string token = token_from(read_options(given).token);
    const std::unique_ptr<Endpoint> endpoint = find_endpoint(required(url, "url"));
    std::unique_ptr<MessageLink> made;
    const auto dial_once = [&] {
      made = open_connection(std::make_unique<Link>(endpoint->dial({attempts_end})), token,
                             attempts_end);
    };
    Error failure;
    for (int64_t pause = kDialPauseNsMin; !attempt(&failure, dial_once);
         pause = std::min(2 * pause, kDialPauseNsMax)) {
      if (!failure.cause) throw failure;
      poll_until(nullptr, 0, std::min(now_ns() + pause, deadline));
      if (now_ns() >= deadline) throw not_reached(url, seconds, failure.message);
    }
    result = new stepwire_connection{std::move(made), {}, {}};
  });
}

stepwire_status stepwire_send(stepwire_connection* handle, const iovec* buffers, size_t count,
                              double seconds, stepwire_error* error) {
  return c_call_or_status(error, [&]() -> Status {
    MessageLink& connection = connection_of(handle);
    const Deadline deadline = Deadline::after(seconds);
    check_array(buffers, count, sizeof(iovec), alignof(iovec), "buffers");
    for (size_t i = 0; i < count; ++i)
      check_array(buffers[i].iov_base, buffers[i].iov_len, 1, 1, "a buffer");
    return finish_send(connection, connection.post(buffers, count), deadline, seconds, error);
  });
}

stepwire_status stepwire_claim(stepwire_connection* handle, size_t size, double seconds,
                               void** room, stepwire_error* error) {
  return c_call(error, [&] {
    void*& result = cleared(room, "room");
    result = connection_of(handle).claim(size, Deadline::after(seconds));
    if (!result) result = connection_of(handle).claim(size, 0);
  });
}

stepwire_status stepwire_send_claimed(stepwire_connection* handle, double seconds,
                                      stepwire_error* error) {
  return c_call_or_status(error, [&]() -> Status {
    MessageLink& connection = connection_of(handle);
    const Deadline deadline = Deadline::after(seconds);
    return finish_send(connection, connection.post_claimed(true), deadline, seconds, error);
  });
}

stepwire_status stepwire_flush(stepwire_connection* handle, double seconds, stepwire_error* error) {
  return c_call_or_status(error, [&]() -> Status {
    MessageLink& connection = connection_of(handle);
    if (connection.wait_until_sent(connection.posted_bytes(), deadline_after(seconds)))
      return STEPWIRE_OK;
    return report(connection.not_sent(seconds), error);
  });
}

stepwire_status stepwire_receive(stepwire_connection* handle, double seconds, void** message,
                                 size_t* size, stepwire_error* error) {
  return c_call_or_status(error,
                          [&] { return receive(handle, seconds, false, message, size, error); });
}

stepwire_status stepwire_receive_in_place(stepwire_connection* handle, double seconds,
                                          const void** message, size_t* size,
                                          stepwire_error* error) {
  return c_call_or_status(error, [&] {
    return receive(handle, seconds, true, const_cast<void**>(message), size, error);
  });
}

stepwire_status stepwire_connection_fd(stepwire_connection* handle, int* fd,
                                       stepwire_error* error) {
  return c_call(error, [&] {
    *required(fd, "fd") = -1;
    *fd = connection_of(handle).fd();
  });
}

void stepwire_connection_close(stepwire_connection* handle, double seconds) {
  if (!handle || handle->connection->origin.is_inherited()) return;
  handle->connection->close(deadline_after(seconds >= 0 ? seconds : 0));
  delete handle;
}
