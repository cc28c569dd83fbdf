#pragma once

#include <array>
#include <cstddef>

#include "base/array.hpp"
#include "base/budget.hpp"

namespace stepwire {

struct alignas(kCacheLineBytes) Buffer {
  size_t size;
  size_t capacity;
  Buffer* next_free;
  bool stale;  // The buffer has been idle since the last trim().

  // The bytes start on a cache line, so a payload's keys and floats are read where they lie.
  char* bytes() noexcept { return reinterpret_cast<char*>(this + 1); }
};

// Recycles buffers, because fresh memory costs a page fault for every 4 KiB. One thread uses it.
class BufferPool {
 public:
  BufferPool() = default;
  BufferPool(const BufferPool&) = delete;
  BufferPool& operator=(const BufferPool&) = delete;
  ~BufferPool();

  // The caller owns the buffer until it gives it back. Returns null when memory is short.
  Buffer* take(size_t size) noexcept;
  // Accepts null.
  void give(Buffer* buffer) noexcept;

  // Counts buffers in `budget` from now on, or with null nowhere. None may be in use.
  void count_in(Budget* budget) noexcept;
  // Frees the buffers that have not been used since the last call.
  void trim() noexcept;

 private:
  // Real jobs' steps fit in this. More would keep one outsized step's memory for ever.
  static constexpr size_t kIdleBytesMax = size_t{512} << 20;
  // Shorter requests are taken even when the budget is full, so that a table can still be dropped.
  static constexpr size_t kAlwaysAllowedBytes = 4096;

  Buffer* allocate(size_t capacity) noexcept;
  void free(Buffer* buffer) noexcept;
  void free_idle() noexcept;

  Budget* budget_ = nullptr;
  std::array<Buffer*, 4 * 64> free_{};  // Each power of two has four sizes.
  size_t idle_bytes_ = 0;
  size_t shed_bytes_ = 0;  // So much of what comes back is freed, since memory ran out.
};

}  // namespace stepwire
