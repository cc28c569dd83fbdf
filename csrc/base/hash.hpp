// Integer mixers. Initial rows, digests and shard placement depend on these exact bits.
#pragma once

#include <cstdint>

namespace stepwire {

inline constexpr uint64_t kGolden64 = 0x9E3779B97F4A7C15;
inline constexpr uint32_t kGolden32 = 0x9E3779B9;

// SplitMix64's finalizer: one to one, and every input bit reaches every output bit.
constexpr uint64_t mix64(uint64_t x) noexcept {
  x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9;
  x = (x ^ (x >> 27)) * 0x94D049BB133111EB;
  return x ^ (x >> 31);
}

// MurmurHash3's finalizer, for loops that must vectorise: AVX2 cannot multiply 64-bit lanes.
constexpr uint32_t mix32(uint32_t x) noexcept {
  x = (x ^ (x >> 16)) * 0x85EBCA6B;
  x = (x ^ (x >> 13)) * 0xC2B2AE35;
  return x ^ (x >> 16);
}

constexpr uint64_t folded_product(uint64_t a, uint64_t b) noexcept {
  const unsigned __int128 product = static_cast<unsigned __int128>(a) * b;
  return static_cast<uint64_t>(product) ^ static_cast<uint64_t>(product >> 64);
}

// A salt differs between objects and runs, so that no fixed set of keys piles up in a hash table.
uint64_t fresh_salt() noexcept;

}  // namespace stepwire
