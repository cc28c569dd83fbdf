#include "transports/rdma/verbs/device.hpp"

#include <fcntl.h>
#include <sys/socket.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>
#include <memory>

#include "api/logger.hpp"
#include "os/clock.hpp"

namespace stepwire {
namespace {

constexpr uint32_t kGidIndexMax = 255;  // A queue pair names its GID in 8 bits.
constexpr int64_t kEventsEveryNs = 100 * kMillisecondNs;

using DeviceList = std::unique_ptr<ibv_device*[], void (*)(ibv_device**)>;

void check_verb(int cause) {
  if (cause) throw os_error(cause);
}

const char* obstacle_of(const ibv_device& device) noexcept {
  // RoCE is InfiniBand's transport too. Only rdma_cm can connect iWARP's queue pairs.
  if (device.transport_type == IBV_TRANSPORT_IB) return nullptr;
  if (device.transport_type == IBV_TRANSPORT_IWARP) return "is iWARP";
  return "has no reliable connections, as with EFA and usNIC";
}

GidKind kind_of(const ibv_gid_entry& entry) noexcept {
  if (entry.gid_type == IBV_GID_TYPE_ROCE_V1) return GidKind::kRoceV1;
  return entry.gid_type == IBV_GID_TYPE_ROCE_V2 ? GidKind::kRoceV2 : GidKind::kInfiniband;
}

void log_event(const std::string& device, const ibv_async_event& event) {
  const ibv_event_type type = event.event_type;
  const bool is_fault = type == IBV_EVENT_CQ_ERR || type == IBV_EVENT_PORT_ERR ||
                        type == IBV_EVENT_QP_ACCESS_ERR || type == IBV_EVENT_QP_FATAL ||
                        type == IBV_EVENT_QP_REQ_ERR;
  std::string what = ibv_event_type_str(type);
  if (type == IBV_EVENT_PORT_ERR || type == IBV_EVENT_PORT_ACTIVE) {
    what = concat({"port ", event.element.port_num, is_fault ? " is down" : " is up"});
  }
  log_message(is_fault ? STEPWIRE_LOG_WARNING : STEPWIRE_LOG_INFO, {"RDMA ", device, ": ", what});
}

}  // namespace

std::vector<ListedDevice> list_devices() {
  int count = 0;
  const DeviceList devices(ibv_get_device_list(&count), ibv_free_device_list);
  // Any other cause means that the kernel, or the container, has no RDMA.
  if (!devices && (errno == EMFILE || errno == ENFILE || errno == ENOMEM)) throw os_error(errno);
  std::vector<ListedDevice> listed;
  for (int i = 0; devices && i < count; ++i)
    listed.push_back({ibv_get_device_name(devices[i]), obstacle_of(*devices[i])});
  return listed;
}

Device::Device(std::string name) : name_(std::move(name)) {
  int count = 0;
  errno = 0;
  const DeviceList devices(ibv_get_device_list(&count), ibv_free_device_list);
  if (devices) errno = 0;
  for (int i = 0; devices && i < count && !context_; ++i) {
    if (name_ == ibv_get_device_name(devices[i])) context_ = ibv_open_device(devices[i]);
  }
  if (!context_) throw os_error(errno ? errno : ENODEV);
  if (context_->cmd_fd >= 0) commands_fd_ = Descriptor(context_->cmd_fd);
  if (context_->async_fd < 0) return;
  events_fd_ = Descriptor(context_->async_fd);
  // Destroying a queue pair takes its events back, so a read that poll() promised could block.
  fcntl(context_->async_fd, F_SETFL, O_NONBLOCK);
}

Device::~Device() {
  if (origin_.is_inherited()) return;
  commands_fd_.release();
  events_fd_.release();
  ibv_close_device(context_);
}

std::vector<Port> Device::ports() const {
  ibv_device_attr whole;
  check_verb(ibv_query_device(context_, &whole));
  std::vector<Port> ports;
  size_t entries_max = 0;
  for (int number = 1; number <= whole.phys_port_cnt; ++number) {
    ibv_port_attr port{};
    check_verb(ibv_query_port(context_, number, &port));
    entries_max += port.gid_tbl_len;
    ports.push_back({.device = name_,
                     .number = static_cast<uint8_t>(number),
                     .active = port.state == IBV_PORT_ACTIVE,
                     .mtu_bytes = 128u << port.active_mtu,
                     .lid = port.link_layer == IBV_LINK_LAYER_ETHERNET ? uint16_t{0} : port.lid,
                     .gids = {},
                     .needs_grh = (port.flags & IBV_QPF_GRH_REQUIRED) != 0,
                     .pkey_count = port.pkey_tbl_len});
  }
  std::vector<ibv_gid_entry> entries(entries_max);
  const ssize_t count = ibv_query_gid_table(context_, entries.data(), entries.size(), 0);
  check_verb(count < 0 ? -count : 0);
  entries.resize(count);
  for (const ibv_gid_entry& entry : entries) {
    if (entry.gid_index > kGidIndexMax || entry.port_num - 1 >= ports.size()) continue;
    Gid gid{static_cast<uint8_t>(entry.gid_index), {}, kind_of(entry)};
    std::memcpy(gid.address.s6_addr, entry.gid.raw, sizeof entry.gid.raw);
    ports[entry.port_num - 1].gids.push_back(gid);
  }
  return ports;
}

bool Device::is_usable() const noexcept {
  const std::lock_guard lock(mutex_);
  return failure_.empty() && (write(commands_fd_.get(), "", 0) == 0 || errno != EACCES);
}

void Device::read_events() {
  events_read_at_ = now_ns();
  while (events_fd_ && failure().empty()) {
    ibv_async_event event;
    if (ibv_get_async_event(context_, &event)) {
      if (errno != EAGAIN && errno != EINTR) fail(os_error(errno));
      return;
    }
    ibv_ack_async_event(&event);  // Destroying the event's queue waits for this call.
    if (event.event_type == IBV_EVENT_DEVICE_FATAL)
      return fail(os_error(ENODEV, {ibv_event_type_str(event.event_type)}));
    log_event(name_, event);
  }
}

void Device::read_events_if_due() {
  if (now_ns() - events_read_at_ >= kEventsEveryNs) read_events();
}

void Device::fail(const Error& cause) {
  const std::string why = "the RDMA device " + name_ + " failed (" + cause.message + "); see dmesg";
  {
    const std::lock_guard lock(mutex_);
    failure_ = why;
    for (const int socket : lifelines_) shutdown(socket, SHUT_RDWR);
  }
  log_message(STEPWIRE_LOG_ERROR, {why});
}

void Device::add_lifeline(int socket) {
  const std::lock_guard lock(mutex_);
  lifelines_.push_back(socket);
}

void Device::remove_lifeline(int socket) noexcept {
  if (origin_.is_inherited()) return;
  const std::lock_guard lock(mutex_);
  std::erase(lifelines_, socket);
}

std::string Device::failure() const {
  if (origin_.is_inherited()) return {};
  const std::lock_guard lock(mutex_);
  return failure_;
}

}  // namespace stepwire
