// Initial rows, from integer mixing and correctly rounded float32 operations alone, so that the
// bits depend on neither the CPU nor libm. docs/internals/formats.md gives the recipe.
#pragma once

#include <bit>

#include "base/hash.hpp"
#include "kernels/settings.hpp"

namespace stepwire::kernel {

// The n-th draw of a row's stream: a multiple of 2^-24 in [0, 1).
inline float draw(uint64_t stream, uint32_t n) noexcept {
  const uint32_t counter = mix32(static_cast<uint32_t>(stream) + n * kGolden32);
  const uint32_t bits = mix32(counter ^ static_cast<uint32_t>(stream >> 32));
  return static_cast<float>(static_cast<int32_t>(bits >> 8)) * 0x1p-24f;
}

// Splits x, which is in (0, 1], into 2^e * m with m near 1, then sums the series of 2 atanh.
inline float natural_log(float x) noexcept {
  constexpr int32_t kSqrtHalfBits = 0x3F3504F3;
  const int32_t bits = std::bit_cast<int32_t>(x);
  const int32_t exponent = (bits - kSqrtHalfBits) >> 23;
  const float m = std::bit_cast<float>(bits - exponent * (1 << 23));
  const float s = (m - 1.0f) / (m + 1.0f);
  const float q = s * s;
  const float series = 1.0f + q * (1.0f / 3 + q * (1.0f / 5 + q * (1.0f / 7)));
  return static_cast<float>(exponent) * 0.693147182f + 2.0f * s * series;
}

// Sums the Taylor series, for x in [-pi/2, pi/2].
inline float sine(float x) noexcept {
  const float q = x * x;
  const float tail = 1.0f / 5040 - q * (1.0f / 362880 - q * (1.0f / 39916800));
  return x * (1.0f - q * (1.0f / 6 - q * (1.0f / 120 - q * tail)));
}

inline void initialize(const Initializer* how, uint64_t key, uint32_t dim, char* out) noexcept {
  typedef float UnalignedFloat __attribute__((aligned(1), may_alias));
  UnalignedFloat* row = reinterpret_cast<UnalignedFloat*>(out);
  const uint64_t stream = mix64(mix64(key + kGolden64) ^ how->seed);
  const float low = how->low, high = how->high, scale = how->scale;
  switch (how->kind) {
    case InitializerKind::kConstant:
      for (uint32_t i = 0; i < dim; ++i) row[i] = low;
      return;
    case InitializerKind::kUniform:
      for (uint32_t i = 0; i < dim; ++i) {
        const float value = low + (high - low) * draw(stream, i);
        row[i] = value < high ? value : low;  // Rounding can reach `high`.
      }
      return;
    case InitializerKind::kNormal:  // Box-Muller.
      for (uint32_t i = 0; i < dim; ++i) {
        const float radius = __builtin_sqrtf(0.0f - 2.0f * natural_log(1.0f - draw(stream, 2 * i)));
        row[i] = scale * radius * sine((draw(stream, 2 * i + 1) - 0.5f) * 3.14159274f);
      }
      return;
  }
}

}  // namespace stepwire::kernel
