// Copying and summing rows.
#pragma once

#include <cstring>

#include "base/prefetch.hpp"
#include "kernels/kernels.hpp"
#include "kernels/optimizers.hpp"
#include "kernels/widths.hpp"

namespace stepwire::kernel {

typedef float Eight __attribute__((vector_size(8 * sizeof(float)), aligned(1), may_alias));

// Fixed-size pieces compile to vector moves; a call to memcpy costs more than a short row does.
inline void copy_row(char* __restrict to, const float* __restrict from, size_t dim) noexcept {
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

inline Magnitude add_repeats(const Repeat* repeats, size_t count, uint32_t given_dim) noexcept {
  return with_width(given_dim, [=](auto dim) {
    RunningPeak peak;
    const auto fetch = [=](size_t i) {
      prefetch_row(repeats[i].so_far, dim);
      prefetch_row(repeats[i].term, dim);
    };
    with_prefetch(count, 2 * dim, fetch, [&](size_t i) {
      const auto [sum, so_far, term] = repeats[i];
      size_t j = 0;
      for (; j + 8 <= dim; j += 8) {
        *reinterpret_cast<Eight*>(sum + j) =
            *reinterpret_cast<const Eight*>(so_far + j) + *reinterpret_cast<const Eight*>(term + j);
      }
      for (; j < dim; ++j) sum[j] = so_far[j] + term[j];
      peak.add(sum, dim);
    });
    return peak.result();
  });
}

inline void bound_row(float* __restrict to, const float* from, size_t dim,
                      Magnitude bound) noexcept {
  for (size_t i = 0; i < dim; ++i) {
    const int32_t bits = std::bit_cast<int32_t>(from[i]);
    to[i] = std::bit_cast<float>((bits & INT32_MIN) | std::min(bits & INT32_MAX, bound));
  }
}

inline void copy_bounded(Sums sums, size_t count, uint32_t given_dim, float* out) noexcept {
  with_width(given_dim, [=](auto dim) {
    with_prefetch(
        count, dim, [=](size_t i) { prefetch_row(sums.rows[i], dim); },
        [=](size_t i) { bound_row(out + i * dim, sums.rows[i], dim, sums.bound); });
  });
}

inline void write_means(const float* const* sums, size_t count, uint32_t dim, float divisor,
                        float* __restrict out) noexcept {
  for (size_t i = 0; i < count; ++i, out += dim) {
    for (size_t j = 0; j < dim; ++j) out[j] = mean_of(sums[i][j], divisor);
  }
}

}  // namespace stepwire::kernel
