#pragma once

#include "os/descriptor.hpp"
#include "ring/ring.hpp"

namespace stepwire {

// One side's view of a shared segment: the control words, then the client's ring, then the
// server's.
class RingSegment {
 public:
  // The control words take a whole number of pages on every machine.
  static constexpr size_t kControlBytes = size_t{64} << 10;

  RingSegment() = default;
  RingSegment(const RingSegment&) = delete;
  ~RingSegment() { unmap(); }

  // `ring_bytes` is a power of two, at least kControlBytes. On failure see errno.
  [[nodiscard]] bool map(int fd, size_t ring_bytes, bool is_server) noexcept;
  void unmap() noexcept;
  // A forked child does not get the mapping, or it would keep the memory after its parent's end.
  bool mapped() const noexcept { return base_ && !origin_.is_inherited(); }
  char* base() const noexcept { return base_; }
  size_t bytes() const noexcept { return bytes_; }

  RingReader reader;
  RingWriter writer;

 private:
  char* base_ = nullptr;
  size_t bytes_ = 0;
  Origin origin_;
};

// Gives a shared memory object all its pages now. Returns an errno, or 0.
[[nodiscard]] int reserve_pages(int fd, size_t bytes) noexcept;

}  // namespace stepwire
