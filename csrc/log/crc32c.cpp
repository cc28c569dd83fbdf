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
#pragma GCC unroll 4
  for (size_t i = 0; i < words; ++i) {
    uint64_t word;
    std::memcpy(&word, bytes + i * sizeof word, sizeof word);
    crc = add_word(crc, word);
  }
  return ~crc;
}

}  // namespace

uint32_t crc32c_portable(uint32_t so_far, const char* bytes, size_t count) noexcept {
  uint32_t crc = ~so_far;
  for (size_t i = 0; i < count; ++i) crc = (crc >> 8) ^ kByteTable[(crc ^ bytes[i]) & 0xFF];
  return ~crc;
}

uint32_t crc32c(uint32_t so_far, const char* bytes, size_t count) noexcept {
  const size_t words = has_instruction() ? count / 8 : 0;
  if (words) so_far = add_words(so_far, bytes, words);
  return crc32c_portable(so_far, bytes + 8 * words, count - 8 * words);
}

}  // namespace stepwire
