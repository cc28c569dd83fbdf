#pragma once

#include <infiniband/verbs.h>

#include <cstddef>

#include "os/descriptor.hpp"

namespace stepwire {

// The memory of one ring is mapped twice in a row, so that no span wraps for the CPU. Only the
// first view is registered, because the second would count against `ulimit -l` again.
class PinnedRing {
 public:
  PinnedRing() = default;
  PinnedRing(const PinnedRing&) = delete;
  ~PinnedRing() { release(); }

  // `bytes` is a whole number of pages. Returns an errno, or 0.
  [[nodiscard]] int pin(ibv_pd* domain, size_t bytes, int access) noexcept;
  void release() noexcept;

  char* data() const noexcept { return data_; }
  const ibv_mr& region() const noexcept { return *region_; }

 private:
  char* data_ = nullptr;
  size_t bytes_ = 0;
  ibv_mr* region_ = nullptr;
  Origin origin_;
};

}  // namespace stepwire
