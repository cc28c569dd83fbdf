// Where a server's time goes, in nanoseconds since it started.
#pragma once

#include <atomic>
#include <cstddef>

#include "os/clock.hpp"

namespace stepwire {

struct Profile {
  int64_t busy = 0;  // The loop was serving requests. The next five are parts of that.
  int64_t pulling = 0, merging = 0, finding = 0, writing = 0;
  int64_t shared = 0;                   // The loop was in a job that it shared with the helpers.
  std::atomic<int64_t> shared_work{0};  // All threads together spent so long in those jobs.
  uint64_t bytes_in_place = 0;
};

// Adds its lifetime to a total. Work on few rows is left out, as the clock would slow it.
class Timed {
 public:
  Timed(int64_t* total, size_t rows) noexcept : total_(rows < 256 ? nullptr : total) {
    if (total_) *total_ -= now_ns();
  }
  Timed(const Timed&) = delete;
  ~Timed() {
    if (total_) *total_ += now_ns();
  }

 private:
  int64_t* const total_;
};

}  // namespace stepwire
