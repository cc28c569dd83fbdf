// A stream and a listener that pass their calls on to Python, through the functions of
// _adapter.pyx.
#pragma once

#include <fcntl.h>

#include "os/descriptor.hpp"
#include "transports/stream/buffers.hpp"
#include "transports/stream/link.hpp"

namespace stepwire {

// `object` is always a reference to a Python object, which release() gives up.
struct PluginCalls {
  ssize_t (*read)(void* object, const iovec* buffers, int count);
  ssize_t (*write)(void* object, const iovec* buffers, int count);
  int (*events)(void* object, int writing);
  int64_t (*peer_user)(void* object);  // A negative result means that the user cannot be told.
  void (*close)(void* object);
  // Returns a reference to a stream and sets its descriptor, or returns null and perhaps a failure.
  void* (*accept)(void* object, int* fd, Error* failure);
  void (*release)(void* object);
};

class PluginReference {
 public:
  PluginReference(const PluginCalls* calls, void* object) noexcept : calls(calls), object(object) {}
  PluginReference(PluginReference&& other) noexcept
      : calls(other.calls), object(std::exchange(other.object, nullptr)) {}
  ~PluginReference() {
    if (!object) return;
    calls->close(object);
    calls->release(object);
  }

  const PluginCalls* const calls;
  void* object;
};

class PluginStreamAdapter : public Stream {
 public:
  // If the plug-in closed its own descriptor early, the number could become another connection's.
  PluginStreamAdapter(PluginReference plugin, int fd)
      : plugin_(std::move(plugin)), fd_(fcntl(fd, F_DUPFD_CLOEXEC, 0)) {}

  int fd() const override { return fd_.get(); }
  ssize_t read(const iovec* buffers, int count) override {
    return plugin_.calls->read(plugin_.object, buffers, count);
  }
  ssize_t write(const iovec* buffers, int count) override {
    return plugin_.calls->write(plugin_.object, buffers, count);
  }
  int prepare_sleep(bool writing) override {
    return plugin_.calls->events(plugin_.object, writing);
  }
  std::optional<uid_t> peer_user() override {
    const int64_t user = plugin_.calls->peer_user(plugin_.object);
    return user < 0 ? std::nullopt : std::optional<uid_t>(user);
  }
  void close() override {
    fd_.close();
    plugin_.calls->close(plugin_.object);
  }

 private:
  PluginReference plugin_;
  Descriptor fd_;
};

class PluginListenerAdapter : public StreamListener {
 public:
  PluginListenerAdapter(PluginReference plugin, int fd) noexcept
      : plugin_(std::move(plugin)), fd_(fd) {}

  int fd() const override { return fd_; }
  std::unique_ptr<Stream> accept() override {
    int fd = -1;
    Error failure;
    PluginReference stream(plugin_.calls, plugin_.calls->accept(plugin_.object, &fd, &failure));
    if (failure.status) throw failure;
    return stream.object ? std::make_unique<PluginStreamAdapter>(std::move(stream), fd) : nullptr;
  }

 private:
  PluginReference plugin_;
  const int fd_;
};

// Both functions take the reference over, also when they fail.
inline bool adapt_stream(Error* error, const PluginCalls* calls, void* object, int fd,
                         std::unique_ptr<Link>* made) {
  PluginReference plugin(calls, object);
  return attempt(error, [&] {
    *made = std::make_unique<Link>(std::make_unique<PluginStreamAdapter>(std::move(plugin), fd));
  });
}

inline bool adapt_listener(Error* error, const PluginCalls* calls, void* object, int fd,
                           std::unique_ptr<StreamListener>* made) {
  PluginReference plugin(calls, object);
  return attempt(error,
                 [&] { *made = std::make_unique<PluginListenerAdapter>(std::move(plugin), fd); });
}

}  // namespace stepwire
