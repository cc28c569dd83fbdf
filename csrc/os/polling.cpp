#include "os/polling.hpp"

#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/timerfd.h>

#include <algorithm>

#include "api/error.hpp"
#include "os/clock.hpp"

namespace stepwire {
namespace {

int control_epoll(int epoll, int operation, int fd, int events) noexcept {
  epoll_event event{};
  event.events = events;
  event.data.fd = fd;
  return epoll_ctl(epoll, operation, fd, &event);
}

}  // namespace

bool poll_until(pollfd* descriptors, size_t count, int64_t deadline) noexcept {
  const timespec left = as_timespec(std::max<int64_t>(deadline - now_ns(), 0));
  return ppoll(descriptors, count, &left, nullptr) > 0;
}

bool poll_until(int fd, int events, int64_t deadline) noexcept {
  pollfd descriptor{fd, static_cast<short>(events), 0};
  return poll_until(&descriptor, 1, deadline);
}

Epoll::Epoll() : epoll_(epoll_create1(EPOLL_CLOEXEC)) {}

void Epoll::add(int fd, int events) {
  checked(control_epoll(this->fd(), EPOLL_CTL_ADD, fd, events));
}
void Epoll::modify(int fd, int events) noexcept {
  control_epoll(this->fd(), EPOLL_CTL_MOD, fd, events);
}
void Epoll::remove(int fd) noexcept { control_epoll(this->fd(), EPOLL_CTL_DEL, fd, 0); }

int Epoll::take_ready(int (&ready)[kReadyMax]) noexcept {
  epoll_event events[kReadyMax];
  const int count = std::max(epoll_wait(fd(), events, kReadyMax, 0), 0);
  for (int i = 0; i < count; ++i) ready[i] = events[i].data.fd;
  return count;
}

Event::Event() : event_(eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC)) {}

void Event::set() noexcept { eventfd_write(fd(), 1); }

void Event::clear() noexcept {
  eventfd_t count;
  eventfd_read(fd(), &count);
}

Timer::Timer() : timer_(timerfd_create(CLOCK_MONOTONIC, TFD_NONBLOCK | TFD_CLOEXEC)) {}

void Timer::set(int64_t deadline) noexcept {
  if (std::exchange(deadline_, deadline) == deadline) return;
  itimerspec when{};  // A time of zero stops the timer.
  if (deadline != kNever) when.it_value = as_timespec(std::max<int64_t>(deadline, 1));
  timerfd_settime(fd(), TFD_TIMER_ABSTIME, &when, nullptr);
}

}  // namespace stepwire
