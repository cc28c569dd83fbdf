// Checking, copying and summing rows.
#pragma once

#include <bit>
#include <cstring>

#include "kernels/kernels.hpp"
#include "kernels/optimizers.hpp"
#include "kernels/prefetch.hpp"

namespace stepwire::kernel {

inline size_t first_not_finite(const float* values, size_t count) noexcept {
  constexpr uint32_t kExponent = 0x7F800000, kSign = 0x80000000;
  // One more than an exponent of all ones carries into the sign bit.
  const auto carry = [](float x) { return (std::bit_cast<uint32_t>(x) & kExponent) + (1u << 23); };
  uint32_t seen = 0;
#pragma GCC unroll 4
  for (size_t i = 0; i < count; ++i) seen |= carry(values[i]);
  if (!(seen & kSign)) return count;
  size_t at = 0;
  while (at < count && !(carry(values[at]) & kSign)) ++at;
  return at;
}

// Fixed-size pieces compile to vector moves; a call to memcpy costs more than a short row does.
inline void copy_row(char* __restrict to, const float* __restrict from, size_t dim) noexcept {
  typedef float Eight __attribute__((vector_size(8 * sizeof(float)), aligned(1), may_alias));
  size_t i = 0;
  for (; i + 8 <= dim; i += 8) {
    *reinterpret_cast<Eight*>(to + i * sizeof(float)) = *reinterpret_cast<const Eight*>(from + i);
  }
  for (; i < dim; ++i) std::memcpy(to + i * sizeof(float), from + i, sizeof(float));
}

inline void gather(const float* const* rows, size_t count, uint32_t dim, char* out) noexcept {
  const RowPrefetcher prefetcher(dim);
  for (size_t i = 0; i < count + prefetcher.ahead; ++i) {
    if (i < count && rows[i]) prefetcher.fetch(rows[i]);
    if (i < prefetcher.ahead) continue;
    const size_t at = i - prefetcher.ahead;
    if (rows[at]) copy_row(out + at * dim * sizeof(float), rows[at], dim);
  }
}

inline size_t add_repeats(const Repeat* repeats, size_t count, uint32_t dim, const float** sums,
                          float* scratch) noexcept {
  const RowPrefetcher prefetcher(dim);
  float* unused = scratch;
  for (size_t i = 0; i < count; ++i) {
    if (i + prefetcher.ahead < count) {
      prefetcher.fetch(repeats[i + prefetcher.ahead].term);
      prefetcher.fetch(sums[repeats[i + prefetcher.ahead].key]);
    }
    const float* term = repeats[i].term;
    const float* so_far = sums[repeats[i].key];
    // A held chunk stays as it came, so a key's first repeat moves its sum to the scratch.
    const size_t offset =
        reinterpret_cast<uintptr_t>(so_far) - reinterpret_cast<uintptr_t>(scratch);
    const bool moved = offset < (unused - scratch) * sizeof(float);
    float* sum = moved ? const_cast<float*>(so_far) : unused;
    unused += moved ? 0 : dim;
#pragma GCC ivdep
    for (size_t j = 0; j < dim; ++j) sum[j] = so_far[j] + term[j];
    sums[repeats[i].key] = sum;
  }
  return unused - scratch;
}

inline void write_means(const float* const* sums, size_t count, uint32_t dim, float divisor,
                        float* __restrict out) noexcept {
  for (size_t i = 0; i < count; ++i, out += dim) {
    for (size_t j = 0; j < dim; ++j) out[j] = mean_of(sums[i][j], divisor);
  }
}

}  // namespace stepwire::kernel
