#include "shard/patch.hpp"

#include <algorithm>
#include <bit>
#include <cstdint>
#include <cstring>

namespace stepwire {

size_t make_patch(const char* earlier, const char* later, size_t size, char* patch) noexcept {
  char* end = std::fill_n(patch, patch_bytes_max(size) - size, 0);
  const auto add = [&](size_t block, size_t bytes) {
    // Which blocks differ cannot be predicted, so each is written, and kept if it does.
    const size_t at = block * kPatchBlockBytes;
    unsigned char differences = 0;
    for (size_t i = 0; i < bytes; ++i) differences |= earlier[at + i] ^ later[at + i];
    std::memcpy(end, later + at, bytes);
    end += (differences != 0) * bytes;
    patch[block / 8] |= (differences != 0) << block % 8;
  };
  for (size_t block = 0; block < size / kPatchBlockBytes; ++block) add(block, kPatchBlockBytes);
  if (size % kPatchBlockBytes) add(size / kPatchBlockBytes, size % kPatchBlockBytes);
  return end - patch;
}

bool apply_patch(const char* patch, size_t length, const iovec* buffers, size_t size) noexcept {
  const size_t map_bytes = patch_bytes_max(size) - size;
  size_t read = map_bytes, buffer_start = 0;
  if (length < map_bytes) return false;
  for (size_t byte = 0; byte < map_bytes; ++byte) {
    for (uint8_t bits = patch[byte]; bits; bits &= bits - 1) {
      size_t at = (8 * byte + std::countr_zero(bits)) * kPatchBlockBytes;
      const size_t end = std::min(at + kPatchBlockBytes, size);
      if (at >= end || end - at > length - read) return false;
      while (at < end) {
        while (at >= buffer_start + buffers->iov_len) buffer_start += buffers++->iov_len;
        const size_t bytes = std::min(end, buffer_start + buffers->iov_len) - at;
        std::memcpy(static_cast<char*>(buffers->iov_base) + (at - buffer_start), patch + read,
                    bytes);
        at += bytes;
        read += bytes;
      }
    }
  }
  return read == length;
}

}  // namespace stepwire
