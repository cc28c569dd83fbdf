// A byte ring with one writer and one reader, in memory that the other side can also scribble on.
// Each side keeps its own cursor privately, and reads the other's once, checking the copy.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <utility>

#include "base/prefetch.hpp"

namespace stepwire {

// The shared words of one ring lie 128 bytes apart, because CPUs fetch cache lines in pairs.
struct RingControl {
  alignas(128) std::atomic<uint64_t> written;
  alignas(128) std::atomic<uint64_t> consumed;
  alignas(128) std::atomic<uint32_t> reader_asleep;
  alignas(128) std::atomic<uint32_t> writer_asleep;
};
static_assert(sizeof(RingControl) == 512 && std::atomic<uint64_t>::is_always_lock_free);

// What the two ends have in common. `data` is mapped twice in a row, so no span wraps.
class RingEnd {
 public:
  void attach(RingControl* control, char* data, size_t capacity) noexcept {
    control_ = control;
    data_ = data;
    capacity_ = capacity;
  }
  // Where the next byte is read or written.
  char* cursor() const noexcept { return data_ + (position_ & (capacity_ - 1)); }
  size_t capacity() const noexcept { return capacity_; }
  // The other side's cursor was impossible.
  bool corrupt() const noexcept { return corrupt_; }

 protected:
  // Pairs with the fence in announce_sleep(): either we see the flag, or the sleeper sees the
  // cursor that we have just stored and stays awake.
  static bool claim_sleeper(std::atomic<uint32_t>& asleep) noexcept {
    std::atomic_thread_fence(std::memory_order_seq_cst);
    return asleep.load(std::memory_order_relaxed) && asleep.exchange(0, std::memory_order_relaxed);
  }
  static void announce_sleep(std::atomic<uint32_t>& asleep) noexcept {
    asleep.store(1, std::memory_order_relaxed);
    std::atomic_thread_fence(std::memory_order_seq_cst);
  }
  static void withdraw_sleep(std::atomic<uint32_t>& asleep) noexcept {
    if (asleep.load(std::memory_order_relaxed)) asleep.store(0, std::memory_order_relaxed);
  }

  RingControl* control_ = nullptr;
  char* data_ = nullptr;
  size_t capacity_ = 0;  // The capacity is a power of two.
  uint64_t position_ = 0;
  bool corrupt_ = false;
};

class RingWriter : public RingEnd {
 public:
  // Free bytes at cursor(). Looks at the reader's cursor only if fewer than `wanted` are known.
  size_t room(size_t wanted) noexcept {
    if (room_ >= wanted) return room_;
    // Pairs with the release in consume(): the reader has finished with these bytes.
    const uint64_t unread = position_ - control_->consumed.load(std::memory_order_acquire);
    corrupt_ |= unread > capacity_;
    return room_ = corrupt_ ? 0 : capacity_ - unread;
  }

  // Returns true if the reader is asleep and must be woken.
  bool publish(size_t count) noexcept {
    room_ -= count;
    control_->written.store(position_ += count, std::memory_order_release);
    const bool asleep = claim_sleeper(control_->reader_asleep);
    warm_up();
    return asleep;
  }

  // Returns false if there is no need to sleep. A sleeper is woken once half the ring is free.
  bool prepare_sleep() noexcept {
    announce_sleep(control_->writer_asleep);
    return room(capacity_ / 2) < capacity_ / 2 && !corrupt_;
  }
  void wake() noexcept { withdraw_sleep(control_->writer_asleep); }

 private:
  static constexpr size_t kWarmBytes = 2048;

  // A short frame would otherwise wait for its lines to come from memory, or from the reader.
  void warm_up() noexcept {
    const uint64_t end = position_ + std::min(room_, kWarmBytes);
    warm_ = std::max(warm_, round_up(position_, kCacheLineBytes));
    for (; warm_ < end; warm_ += kCacheLineBytes) prefetch_to_write(cursor() + (warm_ - position_));
  }

  size_t room_ = 0;
  uint64_t warm_ = 0;
};

class RingReader : public RingEnd {
 public:
  // Unread bytes at cursor(). The writer can still change them: copy first, then check the copy.
  // Each look at the writer's cursor takes that cache line from the writer, so there is one only if
  // fewer than `wanted` bytes are known.
  size_t available(size_t wanted = SIZE_MAX) noexcept {
    if (unread_ >= wanted) return unread_;
    prefetch(cursor());  // The first bytes then come along with the cursor, and not after it.
    // Pairs with the release in publish(): the bytes are there before the cursor is.
    const uint64_t unread = control_->written.load(std::memory_order_acquire) - position_;
    corrupt_ |= unread > capacity_;
    return unread_ = corrupt_ ? 0 : unread;
  }

  // Returns true if the writer is asleep and must be woken.
  bool consume(size_t count) noexcept {
    unread_ -= count;
    position_ += count;
    return !is_lending_ && tell_writer();
  }

  // Consumes bytes, but the writer hears of them and of later ones only at give_back().
  const char* lend(size_t count) noexcept {
    const char* const lent = cursor();
    is_lending_ = true;
    consume(count);
    return lent;
  }
  bool give_back() noexcept { return std::exchange(is_lending_, false) && tell_writer(); }

  // Returns false if there is no need to sleep.
  bool prepare_sleep() noexcept {
    announce_sleep(control_->reader_asleep);
    return !available() && !corrupt_;
  }
  void wake() noexcept { withdraw_sleep(control_->reader_asleep); }

 private:
  bool tell_writer() noexcept {
    control_->consumed.store(position_, std::memory_order_release);
    return unread_ <= capacity_ / 2 && claim_sleeper(control_->writer_asleep);
  }

  size_t unread_ = 0;
  bool is_lending_ = false;
};

}  // namespace stepwire
