#pragma once

#include <algorithm>
#include <cstddef>

#include "base/array.hpp"

namespace stepwire {

// Asks for rows before a loop reaches them, keeping about as many cache lines in flight as a core
// can have.
class RowPrefetcher {
 public:
  explicit RowPrefetcher(size_t floats) noexcept
      : bytes_(std::min(floats * sizeof(float), kRowBytesMax)),
        ahead(std::clamp<size_t>(kInFlightBytes / bytes_, 2, 24)) {}

  void fetch(const float* row) const noexcept {
    const char* start = reinterpret_cast<const char*>(row);
    for (size_t at = 0; at < bytes_; at += kCacheLineBytes) __builtin_prefetch(start + at);
    __builtin_prefetch(start + bytes_ - 1);
  }

 private:
  static constexpr size_t kInFlightBytes = 2048;
  static constexpr size_t kRowBytesMax = 1024;  // Beyond this the hardware follows by itself.
  const size_t bytes_;

 public:
  const size_t ahead;  // In rows.
};

}  // namespace stepwire
