// Moves rows between a caller's arrays and the form in which they travel: one row for each
// distinct key, in float32 or in bfloat16.
#pragma once

#include "base/float_mode.hpp"
#include "kernels/kernels.hpp"
#include "kernels/rows.hpp"

namespace stepwire::kernel {

typedef uint16_t Bfloat16 __attribute__((aligned(1), may_alias));

inline void widen(const char* __restrict values, size_t count, float* __restrict out) noexcept {
  for (size_t i = 0; i < count; ++i)
    out[i] = std::bit_cast<float>(uint32_t{reinterpret_cast<const Bfloat16*>(values)[i]} << 16);
}

inline Magnitude narrow(const char* values, size_t count, char* out) noexcept {
  // A block is read whole before it is written, which lets `out` overlap and the loop vectorize.
  constexpr size_t kBlock = 256;
  Magnitude largest = 0;
  for (size_t start = 0; start < count; start += kBlock) {
    const size_t size = std::min(kBlock, count - start);
    uint32_t bits[kBlock];
    std::memcpy(bits, values + start * sizeof(float), size * sizeof(float));
    Bfloat16* const to = reinterpret_cast<Bfloat16*>(out) + start;
    for (size_t i = 0; i < size; ++i) {
      largest = std::max<Magnitude>(largest, bits[i] & INT32_MAX);
      to[i] = (bits[i] + 0x7FFF + (bits[i] >> 16 & 1)) >> 16;
    }
  }
  return largest;
}

inline void spread(const Spread* given) noexcept {
  const auto [packed, places, count, given_dim, is_narrow, out] = *given;
  with_width(given_dim, [=](auto dim) {
    for (size_t i = 0; i < count; ++i) {
      const size_t at = size_t{places[i]} * dim;
      if (is_narrow) {
        widen(packed + at * sizeof(Bfloat16), dim, out + i * dim);
      } else {
        copy_row(reinterpret_cast<char*>(out + i * dim),
                 reinterpret_cast<const float*>(packed) + at, dim);
      }
    }
  });
}

inline Magnitude sum_by_place(const float* terms, const uint32_t* places, const bool* is_repeat,
                              size_t count, uint32_t given_dim, float* sums) noexcept {
  const StandardFloats standard;
  return with_width(given_dim, [=](auto width) {
    const size_t dim = width;
    RunningPeak peak;
    for (size_t i = 0; i < count; ++i) {
      const float* const term = terms + i * dim;
      float* const sum = sums + places[i] * dim;
      // Whether a key repeats cannot be predicted, so its first term is added too, to the term
      // itself with every bit cleared.
      const int32_t kept = -int32_t{is_repeat[i]};
      const float* const so_far = reinterpret_cast<const float*>(
          (reinterpret_cast<uintptr_t>(sum) & intptr_t{kept}) |
          (reinterpret_cast<uintptr_t>(term) & ~intptr_t{kept}));
#pragma GCC ivdep
      for (size_t j = 0; j < dim; ++j)
        sum[j] = std::bit_cast<float>(std::bit_cast<int32_t>(so_far[j]) & kept) + term[j];
      peak.add(sum, dim);
    }
    return peak.result();
  });
}

}  // namespace stepwire::kernel
