#include "base/buffer_pool.hpp"

#include <bit>
#include <utility>

#ifdef STEPWIRE_INSTRUMENT
#include <sanitizer/asan_interface.h>
#endif

namespace stepwire {
namespace {

size_t capacity_for(size_t size) noexcept {
  size = std::max(size, kCacheLineBytes);
  return round_up(size, std::max(std::bit_floor(size) / 4, kCacheLineBytes));
}

size_t shelf_of(size_t capacity) noexcept {
  const size_t power = std::bit_width(capacity) - 1;
  return 4 * power + ((capacity >> (power - 2)) & 3);
}

// Or ASan would miss a read past a body's end, and the use of a buffer that has been given back.
void mark_usable([[maybe_unused]] Buffer* buffer, [[maybe_unused]] size_t size) noexcept {
#ifdef STEPWIRE_INSTRUMENT
  ASAN_POISON_MEMORY_REGION(buffer->bytes(), buffer->capacity);
  ASAN_UNPOISON_MEMORY_REGION(buffer->bytes(), size);
#endif
}

}  // namespace

BufferPool::~BufferPool() { free_idle(); }

void BufferPool::free_idle() noexcept {
  for (Buffer*& buffer : free_) {
    while (buffer) std::free(std::exchange(buffer, buffer->next_free));
  }
  idle_bytes_ = 0;
}

Buffer* BufferPool::take(size_t size) noexcept {
  const size_t capacity = capacity_for(size);
  Buffer*& shelf = free_[shelf_of(capacity)];
  Buffer* buffer = shelf;
  if (buffer) {
    shelf = buffer->next_free;
    idle_bytes_ -= capacity;
  } else {
    buffer = static_cast<Buffer*>(std::aligned_alloc(alignof(Buffer), sizeof(Buffer) + capacity));
    if (!buffer) {
      // Or the step that took the last of the memory would keep it from the tables for ever.
      shed_bytes_ = kIdleBytesMax;
      if (!idle_bytes_) return nullptr;
      free_idle();
      return take(size);
    }
  }
  *buffer = {size, capacity, nullptr};
  mark_usable(buffer, size);
  return buffer;
}

void BufferPool::give(Buffer* buffer) noexcept {
  if (!buffer) return;
  if (shed_bytes_ || idle_bytes_ + buffer->capacity > kIdleBytesMax) {
    shed_bytes_ -= std::min(shed_bytes_, buffer->capacity);
    return std::free(buffer);
  }
  mark_usable(buffer, 0);
  idle_bytes_ += buffer->capacity;
  buffer->next_free = std::exchange(free_[shelf_of(buffer->capacity)], buffer);
}

}  // namespace stepwire
