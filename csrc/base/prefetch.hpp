#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "base/array.hpp"

namespace stepwire {

inline void prefetch(const void* address) noexcept {
  __builtin_prefetch(address);
  // GCC takes a function that only prefetches for one without effect, and drops the calls to it.
  asm volatile("" : :);
}

inline void prefetch_to_write(const void* address) noexcept {
#if defined(__x86_64__)
  asm volatile("prefetchw (%0)" : : "r"(address));  // Every x86-64 CPU has it, or passes over it.
#else
  __builtin_prefetch(address, 1);
  asm volatile("" : :);
#endif
}

// `row` may be null, to which only an integer can be added.
template <auto kFetch = prefetch>
inline void prefetch_row(const float* row, size_t floats) noexcept {
  constexpr size_t kRowBytesMax = 1024;  // Beyond this the hardware follows by itself.
  const size_t bytes = std::min(floats * sizeof(float), kRowBytesMax);
  const uintptr_t start = reinterpret_cast<uintptr_t>(row);
#pragma GCC unroll 16
  for (size_t at = 0; at < bytes; at += kCacheLineBytes) {
    kFetch(reinterpret_cast<const void*>(start + at));
  }
  // Asking twice for a line costs as much as a second line. Rows of these sizes either all reach
  // into one more or none do, so the test is predictable; for other sizes it would not be.
  const bool regular = bytes % kCacheLineBytes == 0 || (bytes & (bytes - 1)) == 0;
  const size_t offset = start % kCacheLineBytes;
  if (!regular || offset + (bytes - 1) % kCacheLineBytes >= kCacheLineBytes) {
    kFetch(reinterpret_cast<const void*>(start + bytes - 1));
  }
}

// Calls use(i) for 0..count in order, each some time after fetch(i), which asks for a row of
// `floats`. It keeps about as many cache lines in flight as a core can have.
template <class Fetch, class Use>
inline void with_prefetch(size_t count, size_t floats, Fetch fetch, Use use) noexcept {
  constexpr size_t kInFlightFloats = 1024;
  const size_t ahead = std::min(std::clamp<size_t>(kInFlightFloats / floats, 2, 64), count);
  for (size_t i = 0; i < ahead; ++i) fetch(i);
  // There is one loop, as GCC leaves a second copy of use() for the last rows half unvectorized.
  for (size_t i = 0; i < count; ++i) {
    if (i + ahead < count) [[likely]]
      fetch(i + ahead);
    use(i);
  }
}

}  // namespace stepwire
