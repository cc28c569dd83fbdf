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

// The marks let ASan see a read past a body's end, and the use of a buffer that was given back.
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
    while (buffer) free(std::exchange(buffer, buffer->next_free));
  }
  idle_bytes_ = 0;
}

void BufferPool::count_in(Budget* budget) noexcept {
  free_idle();
  budget_ = budget;
}

void BufferPool::trim() noexcept {
  for (Buffer*& shelf : free_) {
    // A shelf is a stack, so its stale buffers are the ones at the bottom.
    Buffer** link = &shelf;
    for (; *link && !(*link)->stale; link = &(*link)->next_free) (*link)->stale = true;
    while (*link) {
      idle_bytes_ -= (*link)->capacity;
      free(std::exchange(*link, (*link)->next_free));
    }
  }
}

Buffer* BufferPool::allocate(size_t capacity) noexcept {
  if (budget_ && capacity > kAlwaysAllowedBytes && !budget_->has_room(capacity)) return nullptr;
  void* const memory = std::aligned_alloc(alignof(Buffer), sizeof(Buffer) + capacity);
  if (memory && budget_) budget_->scratch += capacity;
  return static_cast<Buffer*>(memory);
}

void BufferPool::free(Buffer* buffer) noexcept {
  if (budget_) budget_->scratch -= buffer->capacity;
  std::free(buffer);
}

Buffer* BufferPool::take(size_t size) noexcept {
  const size_t capacity = capacity_for(size);
  Buffer*& shelf = free_[shelf_of(capacity)];
  Buffer* buffer = shelf;
  if (buffer) {
    shelf = buffer->next_free;
    idle_bytes_ -= capacity;
  } else {
    buffer = allocate(capacity);
    if (!buffer) {
      // The step that took the last of the memory must not keep it from the tables for ever.
      shed_bytes_ = kIdleBytesMax;
      if (!idle_bytes_) return nullptr;
      free_idle();
      return take(size);
    }
  }
  *buffer = {size, capacity, nullptr, false};
  mark_usable(buffer, size);
  return buffer;
}

void BufferPool::give(Buffer* buffer) noexcept {
  if (!buffer) return;
  // The default limit leaves the scratch an eighth, and idle buffers must not take the tables'
  // part.
  const bool crowded = budget_ && budget_->scratch > budget_->total_limit / 8;
  if (shed_bytes_ || crowded || idle_bytes_ + buffer->capacity > kIdleBytesMax) {
    shed_bytes_ -= std::min(shed_bytes_, buffer->capacity);
    return free(buffer);
  }
  mark_usable(buffer, 0);
  idle_bytes_ += buffer->capacity;
  buffer->next_free = std::exchange(free_[shelf_of(buffer->capacity)], buffer);
}

}  // namespace stepwire
