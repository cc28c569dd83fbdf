// File descriptors that a forked child lets go of.
//
// Otherwise a child, such as a DataLoader's worker, would keep a dead trainer's connection or a
// stopped server's port open for as long as it lives.
#pragma once

#include <cstdint>
#include <utility>

namespace stepwire {

// Tells the process that made an object from a forked child that has a copy of it.
class Origin {
 public:
  Origin() noexcept;
  bool is_inherited() const noexcept { return generation_ != current_generation; }
  // Throws STEPWIRE_FORKED in a child. `what` names the object.
  void check(const char* what) const;

  // The generation grows by one in each child, before any other thread exists there.
  static uint32_t current_generation;

 private:
  uint32_t generation_;
};

class Descriptor {
 public:
  Descriptor() = default;
  // Takes over the result of a system call, and throws os_error(errno) if that is negative.
  explicit Descriptor(int result);
  Descriptor(Descriptor&& other) noexcept
      : fd_(std::exchange(other.fd_, -1)), origin_(other.origin_) {}
  Descriptor& operator=(Descriptor other) noexcept {
    std::swap(fd_, other.fd_);
    std::swap(origin_, other.origin_);
    return *this;
  }
  ~Descriptor() { close(); }

  // Returns -1 once the descriptor is closed, as it is in a forked child.
  int get() const noexcept { return origin_.is_inherited() ? -1 : fd_; }
  explicit operator bool() const noexcept { return get() >= 0; }

  void close() noexcept;
  // Gives the descriptor up without closing it.
  int release() noexcept;

 private:
  int fd_ = -1;
  Origin origin_;
};

}  // namespace stepwire
