// Copying between a list of buffers and one flat buffer.
#pragma once

#include <sys/uio.h>

#include <algorithm>
#include <cstring>

namespace stepwire {

inline size_t total_bytes(const iovec* buffers, size_t count) noexcept {
  size_t total = 0;
  for (size_t i = 0; i < count; ++i) total += buffers[i].iov_len;
  return total;
}

// Gathering and scattering copy `size` bytes, which the buffers must have between them.
inline void gather_bytes(const iovec* buffers, size_t size, char* flat) noexcept {
  for (; size; ++buffers) {
    const size_t piece = std::min(size, buffers->iov_len);
    if (piece) std::memcpy(flat, buffers->iov_base, piece);
    flat += piece;
    size -= piece;
  }
}

inline void scatter_bytes(const char* flat, size_t size, const iovec* buffers) noexcept {
  for (; size; ++buffers) {
    const size_t piece = std::min(size, buffers->iov_len);
    if (piece) std::memcpy(buffers->iov_base, flat, piece);
    flat += piece;
    size -= piece;
  }
}

}  // namespace stepwire
