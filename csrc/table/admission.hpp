#pragma once

#include <cstdint>

#include "base/hash.hpp"

namespace stepwire {

// When a key without a row gets one. A count of 1 and a chance of 1 admit every key at once.
struct Admission {
  uint32_t min_count;
  double chance;
  uint64_t seed;

  // A draw is the same for every shard count and every retry.
  bool draws(uint64_t key, int64_t clock) const noexcept {
    if (chance >= 1) return true;
    const uint64_t bits =
        mix64(mix64(mix64(key + kGolden64) ^ seed) + (clock + uint64_t{1}) * kGolden64);
    return static_cast<double>(bits >> 11) * 0x1p-53 < chance;
  }
};

}  // namespace stepwire
