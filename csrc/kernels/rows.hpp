// Checking, copying and summing rows.
#pragma once

#include <bit>
#include <cstring>

#include "base/prefetch.hpp"
#include "kernels/kernels.hpp"
#include "kernels/optimizers.hpp"
#include "kernels/widths.hpp"

namespace stepwire::kernel {

inline constexpr uint32_t kExponent = 0x7F800000, kExponentOne = 1u << 23;

// The sign bit is set for a NaN or an infinity: one more than an exponent of all ones carries.
inline uint32_t finiteness_bits(float x) noexcept {
  return (std::bit_cast<uint32_t>(x) & kExponent) + kExponentOne;
}
inline bool says_finite(uint32_t bits) noexcept { return !(bits >> 31); }

inline size_t first_not_finite(const float* values, size_t count) noexcept {
  uint32_t seen = 0;
#pragma GCC unroll 4
  for (size_t i = 0; i < count; ++i) seen |= finiteness_bits(values[i]);
  if (says_finite(seen)) return count;
  size_t at = 0;
  while (at < count && says_finite(finiteness_bits(values[at]))) ++at;
  return at;
}

// Fixed-size pieces compile to vector moves; a call to memcpy costs more than a short row does.
inline void copy_row(char* __restrict to, const float* __restrict from, size_t dim) noexcept {
  typedef float Eight __attribute__((vector_size(8 * sizeof(float)), aligned(1), may_alias));
  size_t i = 0;
#pragma GCC unroll 16
  for (; i + 8 <= dim; i += 8) {
    *reinterpret_cast<Eight*>(to + i * sizeof(float)) = *reinterpret_cast<const Eight*>(from + i);
  }
  for (; i < dim; ++i) std::memcpy(to + i * sizeof(float), from + i, sizeof(float));
}

inline void gather(const float* const* rows, size_t count, uint32_t given_dim, char* out) noexcept {
  with_width(given_dim, [=](auto dim) {
    const auto fetch = [=](size_t i) {
      if (rows[i]) [[likely]]
        prefetch_row(rows[i], dim);
    };
    with_prefetch(count, dim, fetch, [=](size_t i) {
      if (rows[i]) [[likely]]
        copy_row(out + i * dim * sizeof(float), rows[i], dim);
    });
  });
}

inline bool add_repeats(const Repeat* repeats, size_t count, uint32_t given_dim) noexcept {
  typedef uint32_t Bits __attribute__((vector_size(8 * sizeof(float))));
  typedef float Eight __attribute__((vector_size(8 * sizeof(float)), aligned(4), may_alias));
  return with_width(given_dim, [=](auto dim) {
    Bits lanes = {};
    uint32_t seen = 0;
    const auto fetch = [=](size_t i) {
      prefetch_row(repeats[i].sum, dim);
      prefetch_row(repeats[i].term, dim);
    };
    with_prefetch(count, 2 * dim, fetch, [&](size_t i) {
      const auto [sum, term] = repeats[i];
      size_t j = 0;
      for (; j + 8 <= dim; j += 8) {
        Eight& eight = *reinterpret_cast<Eight*>(sum + j);
        eight += *reinterpret_cast<const Eight*>(term + j);
        lanes |= (reinterpret_cast<Bits>(eight) & kExponent) + kExponentOne;
      }
      for (; j < dim; ++j) seen |= finiteness_bits(sum[j] += term[j]);
    });
    for (size_t lane = 0; lane < 8; ++lane) seen |= lanes[lane];
    return says_finite(seen);
  });
}

inline void write_means(const float* const* sums, size_t count, uint32_t dim, float divisor,
                        float* __restrict out) noexcept {
  for (size_t i = 0; i < count; ++i, out += dim) {
    for (size_t j = 0; j < dim; ++j) out[j] = mean_of(sums[i][j], divisor);
  }
}

}  // namespace stepwire::kernel
