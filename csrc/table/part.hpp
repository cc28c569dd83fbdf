#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>

#include "base/hash.hpp"

namespace stepwire {

// Some of a table's entries, column by column, as a checkpoint keeps them. It owns no memory.
// The two `touched` columns are null where entries never expire.
struct Part {
  size_t dim, slot_floats;
  size_t rows, counters, deletions;
  uint64_t* keys;
  float* values;
  float* slots;
  int64_t* touched;
  uint64_t* counter_keys;
  uint32_t* counts;
  int64_t* counter_touched;
  uint64_t* deleted;
};

// A fingerprint tells whether a key's entry is the same as in an earlier checkpoint.
// Client and server must agree on these bits; docs/internals/protocol.md gives the recipe.
inline constexpr uint64_t kDeletedFingerprint = 0;

inline uint64_t fingerprint_floats(uint64_t seed, const float* floats, size_t count) noexcept {
  uint64_t sum = seed;
  for (size_t i = 0; i < count; ++i) {
    uint32_t word;
    std::memcpy(&word, floats + i, sizeof word);
    sum += mix64(seed + (uint64_t{i + 1} << 32 | word));
  }
  return mix64(sum);
}

inline uint64_t row_fingerprint(const float* values, size_t dim, const float* slots,
                                size_t slot_floats, int64_t touched) noexcept {
  const uint64_t seed = mix64(touched + kGolden64);
  return fingerprint_floats(fingerprint_floats(seed, values, dim), slots, slot_floats) | 1;
}

inline uint64_t counter_fingerprint(uint32_t count, int64_t touched) noexcept {
  return mix64(mix64(touched + kGolden64) + count) << 2 | 2;
}

// Writes one for each row, then each counter, then each deleted key.
inline void fingerprint(const Part& part, uint64_t* out) noexcept {
  for (size_t i = 0; i < part.rows; ++i) {
    *out++ =
        row_fingerprint(part.values + i * part.dim, part.dim, part.slots + i * part.slot_floats,
                        part.slot_floats, part.touched ? part.touched[i] : 0);
  }
  for (size_t i = 0; i < part.counters; ++i) {
    *out++ =
        counter_fingerprint(part.counts[i], part.counter_touched ? part.counter_touched[i] : 0);
  }
  for (size_t i = 0; i < part.deletions; ++i) *out++ = kDeletedFingerprint;
}

}  // namespace stepwire
