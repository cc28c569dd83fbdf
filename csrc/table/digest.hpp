#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>

#include "base/hash.hpp"

namespace stepwire {

// The sum of a 128-bit hash of each entry, so neither order nor sharding matters.
// It detects accidents, not forgery. docs/tables.md gives the recipe.
struct Digest {
  uint64_t high = 0;
  uint64_t low = 0;

  void add(uint64_t key, const void* words, size_t word_count) noexcept {
    const uint64_t seed = mix64(key + kGolden64);
    uint64_t a = seed, b = ~seed;
    for (size_t i = 0; i < word_count; ++i) {
      uint32_t word;
      std::memcpy(&word, static_cast<const char*>(words) + i * sizeof word, sizeof word);
      const uint64_t mixed = mix64(seed + (uint64_t{i + 1} << 32 | word));
      a += mixed;
      b ^= mixed;
    }
    high += mix64(a);
    low += mix64(b);
  }
};

}  // namespace stepwire
