#include "transports/rdma/verbs/devices.hpp"

#include <pthread.h>

#include <algorithm>
#include <cerrno>

#include "transports/rdma/verbs/ipoib.hpp"

namespace stepwire {
namespace {

struct ProcessDevices {
  std::mutex mutex;
  std::weak_ptr<Devices> devices;
  std::vector<std::string> have_worked;  // The mutex of the one live Devices guards this.
};

// The record is never destroyed, since other threads outlive static destructors. A forked child
// gets a new one, because it cannot use its parent's contexts.
ProcessDevices& process_devices() {
  static ProcessDevices* current = [] {
    pthread_atfork(nullptr, nullptr, [] { current = new ProcessDevices; });
    return new ProcessDevices;
  }();
  return *current;
}

}  // namespace

std::shared_ptr<Devices> Devices::shared() {
  ProcessDevices& process = process_devices();
  const std::lock_guard lock(process.mutex);
  std::shared_ptr<Devices> devices = process.devices.lock();
  if (!devices) process.devices = devices = std::make_shared<Devices>();
  return devices;
}

Hardware Devices::survey() {
  read_events();
  const std::lock_guard lock(mutex_);
  return survey_locked();
}

Devices::Choice Devices::choose(const std::optional<IpAddress>& ip, const WantedPort& wanted) {
  std::optional<OwnAddress> own;
  if (ip) own = {*ip, find_port_guid(*ip)};
  read_events();
  const std::lock_guard lock(mutex_);
  const PortChoice choice = choose_port(survey_locked(), own, wanted);
  return {choice, open(choice.port.device)};
}

void Devices::read_events() {
  std::unique_lock lock(mutex_);
  const std::vector<std::shared_ptr<Device>> devices = open_;
  lock.unlock();  // Reading the events logs them, and no lock may be held for that.
  for (const std::shared_ptr<Device>& device : devices) device->read_events();
  lock.lock();
  forget_unusable();
}

// A reset, or a process that gives up privileges, makes a context useless. The next use opens
// another.
void Devices::forget_unusable() noexcept {
  std::erase_if(open_, [&](const std::shared_ptr<Device>& device) {
    if (device->is_usable()) return false;
    events_.remove(device->events_fd());
    return true;
  });
}

Hardware Devices::survey_locked() {
  std::vector<std::string>& have_worked = process_devices().have_worked;
  Hardware hardware;
  for (const auto& [name, obstacle] : list_devices()) {
    if (obstacle) {
      hardware.unusable.push_back({name, obstacle});
      continue;
    }
    const bool has_worked = std::count(have_worked.begin(), have_worked.end(), name);
    try {
      for (Port& port : open(name)->ports()) hardware.ports.push_back(std::move(port));
      if (!has_worked) have_worked.push_back(name);
    } catch (const Error& failure) {
      if (failure.cause == EMFILE || failure.cause == ENFILE) throw;
      hardware.unusable.push_back({name, "cannot be opened or queried (" + failure.message + ")",
                                   failure.cause, has_worked});
    }
  }
  return hardware;
}

std::shared_ptr<Device> Devices::open(const std::string& name) {
  for (const std::shared_ptr<Device>& device : open_) {
    if (device->name() == name) return device;
  }
  auto device = std::make_shared<Device>(name);
  if (device->events_fd() >= 0) events_.add(device->events_fd(), POLLIN);
  return open_.emplace_back(std::move(device));
}

}  // namespace stepwire
