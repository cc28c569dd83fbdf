// Finds the largest absolute value among floats.
#pragma once

#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstdint>

namespace stepwire {

// The bits of a float without its sign. They order as absolute values do, with NaN above infinity,
// so one integer maximum tells both how large some floats are and whether all are finite.
using Magnitude = int32_t;
inline constexpr Magnitude kInfinite = 0x7F800000;
// From here on, the nearest bfloat16 is infinity.
inline constexpr Magnitude kInfiniteIfNarrowed = 0x7F7F8000;

inline Magnitude magnitude_of(float x) noexcept { return std::bit_cast<int32_t>(x) & INT32_MAX; }

namespace kernel {

inline Magnitude peak(const float* values, size_t count) noexcept {
  Magnitude largest = 0;
#pragma GCC unroll 4
  for (size_t i = 0; i < count; ++i) largest = std::max(largest, magnitude_of(values[i]));
  return largest;
}

inline size_t first_not_finite(const float* values, size_t count) noexcept {
  if (peak(values, count) < kInfinite) return count;
  size_t at = 0;
  while (at < count && magnitude_of(values[at]) < kInfinite) ++at;
  return at;
}

// Finds the peak of many short rows. The lanes stay in a register, and are only joined at the end.
class RunningPeak {
 public:
  void add(const float* row, size_t count) noexcept {
    size_t i = 0;
    for (; i + kLanes <= count; i += kLanes) {
      const Lanes next = *reinterpret_cast<const Lanes*>(row + i) & INT32_MAX;
      lanes_ = next > lanes_ ? next : lanes_;
    }
    for (; i < count; ++i) rest_ = std::max(rest_, magnitude_of(row[i]));
  }

  Magnitude result() const noexcept {
    Magnitude largest = rest_;
    for (size_t lane = 0; lane < kLanes; ++lane) largest = std::max(largest, +lanes_[lane]);
    return largest;
  }

 private:
  static constexpr size_t kLanes = 8;
  typedef Magnitude Lanes __attribute__((vector_size(4 * kLanes), aligned(4), may_alias));

  Magnitude __attribute__((vector_size(4 * kLanes))) lanes_ = {};
  Magnitude rest_ = 0;
};

}  // namespace kernel
}  // namespace stepwire
