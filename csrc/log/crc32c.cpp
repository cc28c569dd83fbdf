#include "log/crc32c.hpp"

#include <array>
#include <cstring>

#if defined(__x86_64__)
#include <nmmintrin.h>
#else
#include <arm_acle.h>
#include <asm/hwcap.h>
#include <sys/auxv.h>
#endif

namespace stepwire {
namespace {

constexpr auto kByteTable = [] {
  constexpr uint32_t kPolynomial = 0x82F63B78;
  std::array<uint32_t, 256> table{};
  for (uint32_t byte = 0; byte < 256; ++byte) {
    uint32_t crc = byte;
    for (int bit = 0; bit < 8; ++bit) crc = (crc >> 1) ^ (crc & 1 ? kPolynomial : 0);
    table[byte] = crc;
  }
  return table;
}();

constexpr uint32_t add_byte(uint32_t crc, char byte) noexcept {
  return (crc >> 8) ^ kByteTable[(crc ^ byte) & 0xFF];
}

// The instruction takes three cycles, but can start in each, so three lanes are summed at once.
constexpr size_t kLaneWords = 128;

// What a lane of zeros makes of each byte of a sum. The sum is linear, so bits go one at a time.
constexpr auto kAfterLane = [] {
  std::array<std::array<uint32_t, 256>, 4> table{};
  for (int bit = 0; bit < 32; ++bit) {
    uint32_t crc = uint32_t{1} << bit;
    for (size_t i = 0; i < 8 * kLaneWords; ++i) crc = add_byte(crc, 0);
    for (int byte = 0; byte < 256; ++byte)
      if (byte >> bit % 8 & 1) table[bit / 8][byte] ^= crc;
  }
  return table;
}();

uint32_t after_lane(uint32_t crc) noexcept {
  return kAfterLane[0][crc & 0xFF] ^ kAfterLane[1][crc >> 8 & 0xFF] ^
         kAfterLane[2][crc >> 16 & 0xFF] ^ kAfterLane[3][crc >> 24];
}

uint64_t word_at(const char* bytes, size_t place) noexcept {
  uint64_t word;
  std::memcpy(&word, bytes + place * sizeof word, sizeof word);
  return word;
}

#if defined(__x86_64__)
#define WITH_CRC_INSTRUCTION [[gnu::target("sse4.2")]]
bool has_instruction() noexcept { return __builtin_cpu_supports("sse4.2"); }
WITH_CRC_INSTRUCTION uint64_t add_word(uint64_t crc, uint64_t word) noexcept {
  return _mm_crc32_u64(crc, word);
}
#else
#define WITH_CRC_INSTRUCTION [[gnu::target("+crc")]]
bool has_instruction() noexcept { return getauxval(AT_HWCAP) & HWCAP_CRC32; }
WITH_CRC_INSTRUCTION uint64_t add_word(uint64_t crc, uint64_t word) noexcept {
  return __crc32cd(crc, word);
}
#endif

WITH_CRC_INSTRUCTION uint32_t add_words(uint32_t so_far, const char* bytes, size_t words) noexcept {
  uint64_t crc = ~so_far;
  size_t done = 0;
  for (; words - done >= 3 * kLaneWords; done += 3 * kLaneWords) {
    uint64_t second = 0, third = 0;
    for (size_t i = done; i < done + kLaneWords; ++i) {
      crc = add_word(crc, word_at(bytes, i));
      second = add_word(second, word_at(bytes, i + kLaneWords));
      third = add_word(third, word_at(bytes, i + 2 * kLaneWords));
    }
    crc = after_lane(after_lane(crc) ^ second) ^ third;
  }
  for (; done < words; ++done) crc = add_word(crc, word_at(bytes, done));
  return ~crc;
}

}  // namespace

uint32_t crc32c_portable(uint32_t so_far, const char* bytes, size_t count) noexcept {
  uint32_t crc = ~so_far;
  for (size_t i = 0; i < count; ++i) crc = add_byte(crc, bytes[i]);
  return ~crc;
}

uint32_t crc32c(uint32_t so_far, const char* bytes, size_t count) noexcept {
  const size_t words = has_instruction() ? count / 8 : 0;
  if (words) so_far = add_words(so_far, bytes, words);
  return crc32c_portable(so_far, bytes + 8 * words, count - 8 * words);
}

}  // namespace stepwire
