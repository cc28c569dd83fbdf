#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>

#include "table/part.hpp"

namespace stepwire {

// The sum of a 128-bit hash of each entry, so neither order nor sharding matters.
// A digest detects accidents, not forgery. docs/internals/formats.md gives the recipe.
struct Digest {
  uint64_t high = 0;
  uint64_t low = 0;

  void add_row(uint64_t key, std::span<const float> weights,
               std::span<const float> slots) noexcept {
    const uint64_t seed = mix64(key + kGolden64);
    uint64_t a = seed, b = ~seed, place = 0;
    for (const std::span<const float> words : {weights, slots}) {
      for (size_t i = 0; i < words.size(); ++i) {
        uint32_t word;
        std::memcpy(&word, &words[i], sizeof word);
        const uint64_t mixed = mix64(seed + (++place << 32 | word));
        a += mixed;
        b ^= mixed;
      }
    }
    high += mix64(a);
    low += mix64(b);
  }

  void add_counter(uint64_t key, uint32_t count) noexcept {
    // NaN's bits keep a counter apart from any row that a step or assign can give.
    const uint32_t words[] = {UINT32_MAX, count};
    float floats[2];
    std::memcpy(floats, words, sizeof floats);
    add_row(key, floats, {});
  }

  void add_part(const Part& part) noexcept {
    for (size_t i = 0; i < part.rows; ++i) {
      add_row(part.keys[i], {part.values + i * part.dim, part.dim},
              {part.slots + i * part.slot_floats, part.slot_floats});
    }
    for (size_t i = 0; i < part.counters; ++i) add_counter(part.counter_keys[i], part.counts[i]);
  }
};

}  // namespace stepwire
