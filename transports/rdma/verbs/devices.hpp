#pragma once

#include <memory>

#include "os/polling.hpp"
#include "transports/rdma/verbs/device.hpp"

namespace stepwire {

// The devices that a process's listeners and connections share. Any thread may use them.
//
// A device has room for few contexts, and opening one is slow. So a process opens each device once,
// and keeps it for as long as it has any listener or connection.
class Devices {
 public:
  struct Choice : PortChoice {
    std::shared_ptr<Device> device;
  };

  static std::shared_ptr<Devices> shared();

  Hardware survey();
  // Calls choose_port() with this machine's ports.
  Choice choose(const std::optional<IpAddress>& own, const WantedPort& wanted);

  // The descriptor is readable when a device has events. A listener then calls read_events().
  int events_fd() const noexcept { return events_.fd(); }
  void read_events();

 private:
  Hardware survey_locked();
  std::shared_ptr<Device> open(const std::string& name);
  void forget_unusable() noexcept;

  std::mutex mutex_;
  std::vector<std::shared_ptr<Device>> open_;
  Epoll events_;
};

}  // namespace stepwire
