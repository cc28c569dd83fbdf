// Sleeping on descriptors.
#pragma once

#include <poll.h>

#include "os/descriptor.hpp"

namespace stepwire {

// Returns true once a descriptor is ready, or false when a signal comes or the deadline passes.
bool poll_until(pollfd* descriptors, size_t count, int64_t deadline) noexcept;
bool poll_until(int fd, int events, int64_t deadline) noexcept;

// An epoll instance, which also joins several descriptors into one. It is level-triggered.
class Epoll {
 public:
  Epoll();
  int fd() const noexcept { return epoll_.get(); }

  void add(int fd, int events);
  void modify(int fd, int events) noexcept;
  void remove(int fd) noexcept;
  // Writes the descriptors that are ready now, and returns how many there are.
  static constexpr int kReadyMax = 64;
  int take_ready(int (&ready)[kReadyMax]) noexcept;
  void close() noexcept { epoll_.close(); }

 private:
  Descriptor epoll_;
};

// An eventfd: a descriptor that is readable from set() until clear().
class Event {
 public:
  Event();
  int fd() const noexcept { return event_.get(); }
  void set() noexcept;
  void clear() noexcept;
  void close() noexcept { event_.close(); }

 private:
  Descriptor event_;
};

// A timerfd: a descriptor that is readable from a deadline on.
class Timer {
 public:
  static constexpr int64_t kNever = INT64_MAX;

  Timer();
  int fd() const noexcept { return timer_.get(); }
  void set(int64_t deadline) noexcept;

 private:
  Descriptor timer_;
  int64_t deadline_ = kNever;
};

}  // namespace stepwire
