#pragma once

#include <cstdlib>
#include <utility>

#include "table/watcher.hpp"

namespace stepwire {

// A queue of copies of entries, whose memory goes back as they are read.
class PreImages {
 public:
  struct Copy {
    uint64_t key;
    uint32_t count;  // A counter's value, or 0 for a row, whose floats follow.
    uint32_t stamp;

    float* row() noexcept { return reinterpret_cast<float*>(this + 1); }
  };

  PreImages(size_t row_floats, Watching* watching) noexcept
      : copy_bytes_(sizeof(Copy) + (row_floats + 1) / 2 * 2 * sizeof(float)),
        per_block_(std::max<size_t>((size_t{64} << 10) / copy_bytes_, 1)),
        watching_(*watching) {}
  PreImages(const PreImages&) = delete;
  ~PreImages() { pop(size_); }

  size_t size() const noexcept { return size_; }
  size_t bytes() const noexcept { return size_ * copy_bytes_; }

  // Returns room for one more copy, or null when memory is short.
  Copy* push() noexcept {
    const size_t place = (start_ + size_) % per_block_;
    if (!place) {
      Block* const block = static_cast<Block*>(std::malloc(block_bytes()));
      if (!block) return nullptr;
      block->next = nullptr;
      last_ = (first_ ? last_->next : first_) = block;
      count(block_bytes());
      if (watching_.is_full()) watching_.wants_attention = true;
    }
    ++size_;
    return at(last_, place);
  }

  // Calls visit(copy) for the first `count`.
  template <class Visit>
  void visit(size_t count, Visit visit) const noexcept {
    Block* block = first_;
    for (size_t place = start_; count--; ++place) {
      if (place == per_block_) block = block->next, place = 0;
      visit(at(block, place));
    }
  }

  void pop(size_t copies) noexcept {
    size_ -= copies;
    for (start_ += copies; first_ && (start_ >= per_block_ || !size_);) {
      std::free(std::exchange(first_, first_->next));
      count(-block_bytes());
      start_ -= std::min(start_, per_block_);
    }
  }

 private:
  struct alignas(Copy) Block {
    Block* next;
  };

  size_t block_bytes() const noexcept { return sizeof(Block) + per_block_ * copy_bytes_; }
  Copy* at(Block* block, size_t place) const noexcept {
    return reinterpret_cast<Copy*>(reinterpret_cast<char*>(block + 1) + place * copy_bytes_);
  }
  void count(size_t bytes) noexcept {
    watching_.bytes += bytes, watching_.pre_image_bytes += bytes;
  }

  const size_t copy_bytes_, per_block_;
  Watching& watching_;
  Block *first_ = nullptr, *last_ = nullptr;
  size_t start_ = 0, size_ = 0;
};

}  // namespace stepwire
