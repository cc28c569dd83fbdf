#pragma once

#include <array>
#include <cstddef>

#include "base/array.hpp"

namespace stepwire {

struct alignas(kCacheLineBytes) Buffer {
  size_t size;
  size_t capacity;
  Buffer* next_free;

  // Starts on a cache line, so a payload's keys and floats are read where they lie.
  char* bytes() noexcept { return reinterpret_cast<char*>(this + 1); }
};

// Recycles buffers, because fresh memory costs a page fault for every 4 KiB. For one thread.
class BufferPool {
 public:
  BufferPool() = default;
  BufferPool(const BufferPool&) = delete;
  BufferPool& operator=(const BufferPool&) = delete;
  ~BufferPool();

  // Null when memory is short. The caller owns the buffer until it gives it back.
  Buffer* take(size_t size) noexcept;
  // Accepts null.
  void give(Buffer* buffer) noexcept;

 private:
  // Enough for the steps of real jobs; more would keep one outsized step's memory for ever.
  static constexpr size_t kIdleBytesMax = size_t{512} << 20;

  void free_idle() noexcept;

  std::array<Buffer*, 4 * 64> free_{};  // Four sizes for each power of two.
  size_t idle_bytes_ = 0;
  size_t shed_bytes_ = 0;  // So much of what comes back is freed, since memory ran out.
};

}  // namespace stepwire
