#include "base/xxh3.hpp"

#include <bit>
#include <cstring>

#include "base/hash.hpp"

namespace stepwire {
namespace {

// The constants are those of the xxHash specification.
constexpr uint64_t kPrimes32[] = {0x9E3779B1, 0x85EBCA77, 0xC2B2AE3D};
constexpr uint64_t kPrimes64[] = {0x9E3779B185EBCA87, 0xC2B2AE3D27D4EB4F, 0x165667B19E3779F9,
                                  0x85EBCA77C2B2AE63, 0x27D4EB2F165667C5};
constexpr uint64_t kMixers[] = {0x165667919E3779F9, 0x9FB21C651E98DF25};
constexpr char kSecret[] =
    "\xb8\xfe\x6c\x39\x23\xa4\x4b\xbe\x7c\x01\x81\x2c\xf7\x21\xad\x1c\xde\xd4\x6d\xe9\x83\x90\x97"
    "\xdb\x72\x40\xa4\xa4\xb7\xb3\x67\x1f\xcb\x79\xe6\x4e\xcc\xc0\xe5\x78\x82\x5a\xd0\x7d\xcc\xff"
    "\x72\x21\xb8\x08\x46\x74\xf7\x43\x24\x8e\xe0\x35\x90\xe6\x81\x3a\x26\x4c\x3c\x28\x52\xbb\x91"
    "\xc3\x00\xcb\x88\xd0\x65\x8b\x1b\x53\x2e\xa3\x71\x64\x48\x97\xa2\x0d\xf9\x4e\x38\x19\xef\x46"
    "\xa9\xde\xac\xd8\xa8\xfa\x76\x3f\xe3\x9c\x34\x3f\xf9\xdc\xbb\xc7\xc7\x0b\x4f\x1d\x8a\x51\xe0"
    "\x4b\xcd\xb4\x59\x31\xc8\x9f\x7e\xc9\xd9\x78\x73\x64\xea\xc5\xac\x83\x34\xd3\xeb\xc3\xc5\x81"
    "\xa0\xff\xfa\x13\x63\xeb\x17\x0d\xdd\x51\xb7\xf0\xda\x49\xd3\x16\x55\x26\x29\xd4\x68\x9e\x2b"
    "\x16\xbe\x58\x7d\x47\xa1\xfc\x8f\xf8\xb8\xd1\x7a\xd0\x31\xce\x45\xcb\x3a\x8f\x95\x16\x04\x28"
    "\xaf\xd7\xfb\xca\xbb\x4b\x40\x7e";

template <class Word = uint64_t>
uint64_t word(const char* at) noexcept {
  Word value;
  std::memcpy(&value, at, sizeof value);
  return value;
}

uint64_t secret(size_t at) noexcept { return word(kSecret + at); }
uint64_t shifted(uint64_t x, int bits) noexcept { return x ^ x >> bits; }
uint64_t avalanche(uint64_t x) noexcept { return shifted(shifted(x, 37) * kMixers[0], 32); }

uint64_t mix_pair(const char* text, size_t key) noexcept {
  return folded_product(word(text) ^ secret(key), word(text + 8) ^ secret(key + 8));
}

uint64_t up_to_16(const char* text, size_t size) noexcept {
  if (size > 8) {
    const uint64_t low = word(text) ^ secret(24) ^ secret(32);
    const uint64_t high = word(text + size - 8) ^ secret(40) ^ secret(48);
    return avalanche(size + __builtin_bswap64(low) + high + folded_product(low, high));
  }
  if (size >= 4) {
    uint64_t x = word<uint32_t>(text + size - 4) + (word<uint32_t>(text) << 32);
    x ^= secret(8) ^ secret(16);
    x = (x ^ std::rotl(x, 49) ^ std::rotl(x, 24)) * kMixers[1];
    return shifted((x ^ ((x >> 35) + size)) * kMixers[1], 28);
  }
  uint64_t x = secret(56) ^ secret(64);
  if (size) {
    const auto byte = [=](size_t at) { return word<uint8_t>(text + at); };
    x = byte(size - 1) | size << 8 | byte(0) << 16 | byte(size / 2) << 24;
    x ^= word<uint32_t>(kSecret) ^ word<uint32_t>(kSecret + 4);
  }
  return shifted(shifted(shifted(x, 33) * kPrimes64[1], 29) * kPrimes64[2], 32);
}

uint64_t in_stripes(const char* text, size_t size) noexcept {
  uint64_t lanes[] = {kPrimes32[2], kPrimes64[0], kPrimes64[1], kPrimes64[2],
                      kPrimes64[3], kPrimes32[1], kPrimes64[4], kPrimes32[0]};
  const auto add_stripe = [&](const char* stripe, size_t key) {
    for (size_t i = 0; i < 8; ++i) {
      const uint64_t keyed = word(stripe + 8 * i) ^ secret(key + 8 * i);
      lanes[i] += word(stripe + 8 * (i ^ 1)) + (keyed & UINT32_MAX) * (keyed >> 32);
    }
  };
  for (size_t stripe = 0; stripe < (size - 1) / 64; ++stripe) {
    add_stripe(text + 64 * stripe, stripe % 16 * 8);
    for (size_t i = 0; stripe % 16 == 15 && i < 8; ++i)
      lanes[i] = (shifted(lanes[i], 47) ^ secret(128 + 8 * i)) * kPrimes32[0];
  }
  add_stripe(text + size - 64, 121);
  uint64_t sum = size * kPrimes64[0];
  for (size_t i = 0; i < 4; ++i)
    sum += mix_pair(reinterpret_cast<const char*>(lanes + 2 * i), 11 + 16 * i);
  return avalanche(sum);
}

}  // namespace

uint64_t xxh3(const char* text, size_t size) noexcept {
  if (size <= 16) return up_to_16(text, size);
  if (size > 240) return in_stripes(text, size);
  uint64_t sum = size * kPrimes64[0];
  if (size <= 128) {
    for (size_t i = 0; i <= (size - 1) / 32; ++i)
      sum += mix_pair(text + 16 * i, 32 * i) + mix_pair(text + size - 16 * (i + 1), 32 * i + 16);
    return avalanche(sum);
  }
  for (size_t i = 0; i < 8; ++i) sum += mix_pair(text + 16 * i, 16 * i);
  sum = avalanche(sum);
  for (size_t i = 8; i < size / 16; ++i) sum += mix_pair(text + 16 * i, 16 * (i - 8) + 3);
  return avalanche(sum + mix_pair(text + size - 16, 119));
}

}  // namespace stepwire
