#pragma once

#include <infiniband/verbs.h>

#include <atomic>
#include <mutex>

#include "os/descriptor.hpp"
#include "transports/rdma/ports.hpp"

namespace stepwire {

// A device's name, with what keeps rdma:// from using it, or null.
struct ListedDevice {
  std::string name;
  const char* obstacle;
};

// Listing the devices opens none of them.
std::vector<ListedDevice> list_devices();

// An open device. Any thread may use it, and each queue pair's owner keeps it open.
class Device {
 public:
  explicit Device(std::string name);
  Device(const Device&) = delete;
  ~Device();

  const std::string& name() const noexcept { return name_; }
  ibv_context* context() const noexcept { return context_; }
  // Links and GID tables change, so each call reads them again.
  std::vector<Port> ports() const;
  // Returns false once the device has died, or a change of credentials has Linux refuse its use.
  bool is_usable() const noexcept;

  // The descriptor is readable when the device has events, or is -1 if the device reports none.
  int events_fd() const noexcept { return events_fd_.get(); }
  // Logs the device's events, which the kernel would otherwise queue without bound.
  void read_events();
  // Reads the events at most ten times a second, for a connection that is about to sleep.
  void read_events_if_due();

  // A queue pair may never report that its device has died, so these sockets are shut down then.
  void add_lifeline(int socket);
  void remove_lifeline(int socket) noexcept;
  // Returns what killed the device, or nothing while the device lives.
  std::string failure() const;

 private:
  void fail(const Error& cause);

  const std::string name_;
  ibv_context* context_ = nullptr;
  // libibverbs closes these two, but a forked child must let go of them too.
  Descriptor commands_fd_, events_fd_;
  Origin origin_;
  std::atomic<int64_t> events_read_at_{0};
  mutable std::mutex mutex_;
  std::vector<int> lifelines_;
  std::string failure_;
};

}  // namespace stepwire
