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
    const size_t row_bytes = dim * (is_narrow ? sizeof(Bfloat16) : sizeof(float));
    const auto row = [=](size_t i) { return packed + places[i] * row_bytes; };
    const auto fetch = [=](size_t i) {
      prefetch_row(reinterpret_cast<const float*>(row(i)), dim);
      prefetch_row<prefetch_to_write>(out + i * dim, dim);
    };
    with_prefetch(count, 2 * dim, fetch, [=](size_t i) {
      if (is_narrow) return widen(row(i), dim, out + i * dim);
      copy_row(reinterpret_cast<char*>(out + i * dim), reinterpret_cast<const float*>(row(i)), dim);
    });
  });
}

inline Magnitude sum_by_place(const float* terms, const uint32_t* places, const bool* is_repeat,
                              size_t count, uint32_t given_dim, float* sums) noexcept {
  typedef int32_t EightBits __attribute__((vector_size(sizeof(Eight)), aligned(4), may_alias));
  const StandardFloats standard;
  return with_width(given_dim, [=](auto dim) {
    RunningPeak peak;
    // The server has read the sums last, so their lines are in another core's cache.
    const auto fetch = [=](size_t i) {
      prefetch_row(terms + i * dim, dim);
      prefetch_row<prefetch_to_write>(sums + size_t{places[i]} * dim, dim);
    };
    with_prefetch(count, 2 * dim, fetch, [&, dim](size_t i) {
      const float* const term = terms + i * dim;
      float* const sum = sums + size_t{places[i]} * dim;
      // Whether a key repeats cannot be predicted, so a first term is added too, to cleared bits.
      const int32_t kept = -int32_t{is_repeat[i]};
      size_t j = 0;
      for (; j + 8 <= dim; j += 8) {
        const Eight so_far = Eight(*reinterpret_cast<const EightBits*>(sum + j) & kept);
        *reinterpret_cast<Eight*>(sum + j) = so_far + *reinterpret_cast<const Eight*>(term + j);
      }
      for (; j < dim; ++j)
        sum[j] = std::bit_cast<float>(std::bit_cast<int32_t>(sum[j]) & kept) + term[j];
      peak.add(sum, dim);
    });
    return peak.result();
  });
}

}  // namespace stepwire::kernel
