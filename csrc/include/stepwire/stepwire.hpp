// libstepwire for C++17: handles that free themselves, and exceptions in place of statuses.
// <stepwire/stepwire.h> says what each call does.
#pragma once

#include <stepwire/stepwire.h>

#include <cstdio>
#include <initializer_list>
#include <memory>
#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

namespace stepwire {
// The inner name keeps these classes apart from the library's own of the same names.
inline namespace v1 {

class Error : public std::runtime_error {
 public:
  Error(stepwire_status status, const std::string& message)
      : std::runtime_error(message + " [" + stepwire_status_name(status) + "]"), status_(status) {}
  stepwire_status status() const noexcept { return status_; }

 private:
  stepwire_status status_;
};

namespace detail {

// Returns false for a timeout, which a loop expects, and throws for any other failure.
template <class Function, class... Arguments>
bool call(Function function, Arguments... arguments) {
  stepwire_error error;
  const stepwire_status status = function(arguments..., &error);
  if (status != STEPWIRE_OK && status != STEPWIRE_TIMEOUT) throw Error(status, error.message);
  return status == STEPWIRE_OK;
}

template <class Handle>
using Owned = std::unique_ptr<Handle, void (*)(Handle*)>;

}  // namespace detail

// Options with their size set, and every other field at its default.
template <class Options>
Options options() {
  Options made{};
  made.size = sizeof made;
  return made;
}

// ---- The codec ----

// The keys and gradients are borrowed.
struct Payload {
  stepwire_header header = STEPWIRE_HEADER_DEFAULTS;
  const uint64_t* keys = nullptr;
  const float* grads = nullptr;
};

inline std::vector<char> pack(const Payload& payload) {
  size_t size = 0;
  detail::call(stepwire_pack, &payload.header, payload.keys, payload.grads, nullptr, size, &size);
  std::vector<char> bytes(size);
  detail::call(stepwire_pack, &payload.header, payload.keys, payload.grads, bytes.data(), size,
               &size);
  return bytes;
}

inline Payload unpack(std::string_view bytes) {
  Payload payload;
  detail::call(stepwire_unpack, bytes.data(), bytes.size(), &payload.header, &payload.keys,
               &payload.grads);
  return payload;
}

// ---- Messages ----

// Some bytes of a message to send. They are borrowed.
struct Bytes : iovec {
  Bytes(const void* data, size_t size) : iovec{const_cast<void*>(data), size} {}
  Bytes(std::string_view text) : Bytes(text.data(), text.size()) {}
  Bytes(const std::string& text) : Bytes(text.data(), text.size()) {}
  template <class Item>
  Bytes(const std::vector<Item>& items) : Bytes(items.data(), items.size() * sizeof(Item)) {}
};

class Connection {
 public:
  explicit Connection(stepwire_connection* taken) noexcept
      : handle_(taken, [](stepwire_connection* each) { stepwire_connection_close(each, 1); }) {}

  // Returns false if the time ran out. The rest of the message then goes out during later calls.
  bool send(std::initializer_list<Bytes> buffers, double seconds) {
    static_assert(sizeof(Bytes) == sizeof(iovec));
    return detail::call(stepwire_send, get(), buffers.begin(), buffers.size(), seconds);
  }
  bool flush(double seconds) { return detail::call(stepwire_flush, get(), seconds); }

  // Returns nothing if the time ran out. The message lasts until the next call.
  std::optional<std::string_view> receive(double seconds) {
    void* message = nullptr;
    size_t size = 0;
    if (!detail::call(stepwire_receive, get(), seconds, &message, &size)) return std::nullopt;
    return std::string_view(static_cast<const char*>(message), size);
  }

  // The next three calls save the copies. <stepwire/stepwire.h> has their contract.
  char* claim(size_t size, double seconds) {
    void* room = nullptr;
    detail::call(stepwire_claim, get(), size, seconds, &room);
    return static_cast<char*>(room);
  }
  bool send_claimed(double seconds) { return detail::call(stepwire_send_claimed, get(), seconds); }
  std::optional<std::string_view> receive_in_place(double seconds) {
    const void* message = nullptr;
    size_t size = 0;
    if (!detail::call(stepwire_receive_in_place, get(), seconds, &message, &size))
      return std::nullopt;
    return std::string_view(static_cast<const char*>(message), size);
  }

  int fd() const {
    int fd = -1;
    detail::call(stepwire_connection_fd, get(), &fd);
    return fd;
  }
  // The destructor closes the connection too, with one second.
  void close(double seconds) noexcept { stepwire_connection_close(handle_.release(), seconds); }
  stepwire_connection* get() const noexcept { return handle_.get(); }

 private:
  detail::Owned<stepwire_connection> handle_;
};

inline Connection dial(const std::string& url, double seconds,
                       const stepwire_dial_options& how = options<stepwire_dial_options>()) {
  stepwire_connection* made = nullptr;
  detail::call(stepwire_dial, url.c_str(), &how, seconds, &made);
  return Connection(made);
}

class Listener {
 public:
  explicit Listener(const std::string& url,
                    const stepwire_listen_options& how = options<stepwire_listen_options>()) {
    stepwire_listener* made = nullptr;
    detail::call(stepwire_listen, url.c_str(), &how, &made);
    handle_.reset(made);
  }

  // Returns nothing if the time ran out.
  std::optional<Connection> accept(double seconds) {
    stepwire_connection* made = nullptr;
    if (!detail::call(stepwire_accept, get(), seconds, &made)) return std::nullopt;
    return Connection(made);
  }

  const char* url() const noexcept { return stepwire_listener_url(get()); }
  int fd() const noexcept { return stepwire_listener_fd(get()); }
  stepwire_listener* get() const noexcept { return handle_.get(); }

 private:
  detail::Owned<stepwire_listener> handle_{nullptr, stepwire_listener_close};
};

// ---- The coordinator ----

class Coordinator {
 public:
  explicit Coordinator(
      const stepwire_coordinator_options& how = options<stepwire_coordinator_options>()) {
    stepwire_coordinator* made = nullptr;
    detail::call(stepwire_coordinator_create, &how, &made);
    handle_.reset(made);
  }

  // Returns the last committed step. `apply(const stepwire_step&)` fails the session by throwing.
  template <class Apply>
  int64_t exchange(const std::string& table, std::string_view payload, Apply apply) {
    int64_t committed = -1;
    detail::call(stepwire_exchange, get(), table.c_str(), payload.data(), payload.size(),
                 run<Apply>, &apply, &committed);
    return committed;
  }

  void fail(const std::string& table, uint64_t session, const std::string& cause) {
    detail::call(stepwire_coordinator_fail, get(), table.c_str(), session, cause.c_str());
  }

  // Returns the last committed step once `step` is committed, or nothing if the time ran out.
  std::optional<int64_t> wait(const std::string& table, uint64_t session, int64_t step,
                              double seconds) {
    int64_t committed = -1;
    if (!detail::call(stepwire_coordinator_wait, get(), table.c_str(), session, step, seconds,
                      &committed)) {
      return std::nullopt;
    }
    return committed;
  }

  int fd() const {
    int fd = -1;
    detail::call(stepwire_coordinator_fd, get(), &fd);
    return fd;
  }
  stepwire_coordinator* get() const noexcept { return handle_.get(); }

 private:
  template <class Apply>
  static int run(void* apply, const stepwire_step* step, stepwire_error* error) noexcept {
    try {
      (*static_cast<Apply*>(apply))(*step);
      return 0;
    } catch (const std::exception& failure) {
      std::snprintf(error->message, sizeof error->message, "%s", failure.what());
    } catch (...) {
      std::snprintf(error->message, sizeof error->message, "apply threw an unknown exception");
    }
    return 1;
  }

  detail::Owned<stepwire_coordinator> handle_{nullptr, stepwire_coordinator_destroy};
};

// ---- The table ----

inline stepwire_table_options table_options(uint32_t dim, uint32_t optimizer) {
  auto made = options<stepwire_table_options>();
  detail::call(stepwire_table_defaults, dim, optimizer, &made);
  return made;
}

class Table {
 public:
  Table(const std::string& name, const stepwire_table_options& how) {
    stepwire_table* made = nullptr;
    detail::call(stepwire_table_create, name.c_str(), &how, &made);
    handle_.reset(made);
  }

  void pull(const uint64_t* keys, size_t count, bool initial, float* rows) const {
    detail::call(stepwire_table_pull, get(), keys, count, initial, rows);
  }
  void apply(const uint64_t* keys, size_t count, const float* grads, float learning_rate) {
    detail::call(stepwire_table_apply, get(), keys, count, grads, learning_rate);
  }
  void assign(const uint64_t* keys, size_t count, const float* rows, bool replace = true) {
    detail::call(stepwire_table_assign, get(), keys, count, rows, replace);
  }
  void erase(const uint64_t* keys, size_t count) {
    detail::call(stepwire_table_delete, get(), keys, count);
  }

  uint64_t rows() const {
    uint64_t count = 0;
    detail::call(stepwire_table_rows, get(), &count);
    return count;
  }
  std::string digest() const {
    char digits[33];
    detail::call(stepwire_table_digest, get(), digits);
    return digits;
  }
  stepwire_table* get() const noexcept { return handle_.get(); }

 private:
  detail::Owned<stepwire_table> handle_{nullptr, stepwire_table_destroy};
};

}  // namespace v1
}  // namespace stepwire
