#pragma once

#include "base/array.hpp"

namespace stepwire {

// Bytes that wait for their turn, in one piece.
class ByteQueue {
 public:
  size_t size() const noexcept { return end_ - start_; }
  char* front() const noexcept { return bytes_.data() + start_; }

  // Returns room at the back for bytes that push() then adds, or null when memory is short.
  char* claim(size_t count) noexcept {
    // Moving no more than was consumed keeps the cost of a byte constant.
    if (start_ && start_ >= size()) {
      std::memmove(bytes_.data(), front(), size());
      end_ -= start_;
      start_ = 0;
    }
    return bytes_.reserve(end_ + count, end_) ? bytes_.data() + end_ : nullptr;
  }
  void push(size_t count) noexcept { end_ += count; }

  void pop(size_t count) noexcept {
    start_ += count;
    if (start_ != end_) return;
    start_ = end_ = 0;
    if (bytes_.capacity() > kIdleBytesMax) bytes_.release();
  }

 private:
  // One slow moment should not leave a connection holding a whole reply's memory.
  static constexpr size_t kIdleBytesMax = size_t{16} << 20;

  Array<char> bytes_;
  size_t start_ = 0;
  size_t end_ = 0;
};

}  // namespace stepwire
