#pragma once

#include <time.h>

#include <cstdint>
#include <utility>

namespace stepwire {

inline constexpr int64_t kMillisecondNs = 1'000'000, kSecondNs = 1'000'000'000;

// The clock of Python's time.monotonic().
inline int64_t now_ns() noexcept {
  timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * kSecondNs + now.tv_nsec;
}

// Returns now_ns() as of the kernel's last tick, up to 10 ms ago, for a fraction of the cost.
inline int64_t coarse_now_ns() noexcept {
  timespec now;
  clock_gettime(CLOCK_MONOTONIC_COARSE, &now);
  return now.tv_sec * kSecondNs + now.tv_nsec;
}

inline timespec as_timespec(int64_t ns) noexcept { return {ns / kSecondNs, ns % kSecondNs}; }

// A value of now_ns() at which to give up. One made from a timeout starts to run when it is first
// looked at, so that a call which need not wait does not read the clock.
class Deadline {
 public:
  Deadline(int64_t ns) noexcept : ns_(ns) {}
  Deadline(const Deadline&) = delete;  // A copy would start by itself.
  // The timeout may be infinite. A negative one, or NaN, throws.
  static Deadline after(double seconds);

  operator int64_t() const noexcept {
    if (std::exchange(is_timeout_, false)) ns_ += now_ns();
    return ns_;
  }

 private:
  Deadline(int64_t ns, bool is_timeout) noexcept : ns_(ns), is_timeout_(is_timeout) {}

  mutable int64_t ns_;
  mutable bool is_timeout_ = false;
};

// Returns a deadline that starts to run now.
inline int64_t deadline_after(double seconds) { return Deadline::after(seconds); }

}  // namespace stepwire
