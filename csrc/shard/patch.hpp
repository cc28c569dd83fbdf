// A patch turns the bytes of an earlier reply into those of a later one of the same length. It has
// a bit for each block, and then the blocks whose bit is set.
#pragma once

#include <sys/uio.h>

#include <cstddef>

namespace stepwire {

// A block is a row of 16 numbers in bfloat16. Only the last one may be shorter.
inline constexpr size_t kPatchBlockBytes = 32;

constexpr size_t patch_bytes_max(size_t size) noexcept {
  return (size + 8 * kPatchBlockBytes - 1) / (8 * kPatchBlockBytes) + size;
}

// Returns the patch's length.
size_t make_patch(const char* earlier, const char* later, size_t size, char* patch) noexcept;

// The earlier bytes fill `buffers`, which have `size` between them. Returns false, with some of
// them changed, unless the patch is one for so many bytes.
[[nodiscard]] bool apply_patch(const char* patch, size_t length, const iovec* buffers,
                               size_t size) noexcept;

}  // namespace stepwire
