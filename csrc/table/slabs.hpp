#pragma once

#include <cstdint>

#include "base/array.hpp"
#include "base/budget.hpp"

namespace stepwire {

// Items of one size, known by number, that never move. Memory is mapped a slab at a time, in huge
// pages where the kernel allows, and becomes resident as it is used.
class Slabs {
 public:
  static constexpr uint32_t kNone = UINT32_MAX;
  static constexpr uint32_t kItemsMax = INT32_MAX;

  Slabs(size_t item_bytes, Budget* budget) noexcept;
  Slabs(const Slabs&) = delete;
  ~Slabs();

  // An item with unset contents, or kNone when memory is short.
  uint32_t take() noexcept;
  void give(uint32_t item) noexcept;

  // Where the items are, until the next take(). A loop can keep it in registers.
  struct Map {
    char* const* slabs;
    size_t item_bytes;
    uint32_t shift, mask;

    template <class T>
    T* at(uint32_t item) const noexcept {
      return reinterpret_cast<T*>(slabs[item >> shift] + (item & mask) * item_bytes);
    }
  };
  Map map() const noexcept { return {slabs_.data(), item_bytes_, shift_, mask_}; }
  template <class T>
  T* at(uint32_t item) const noexcept {
    return map().at<T>(item);
  }
  size_t size() const noexcept { return size_; }
  size_t numbers() const noexcept { return never_used_; }  // Every item's number is below this.
  // Items that were given back still count: they stay resident, for the next take().
  size_t bytes() const noexcept { return never_used_ * item_bytes_; }
  size_t item_bytes() const noexcept { return item_bytes_; }
  size_t bytes_needed(size_t more_items) const noexcept {
    return (std::max<size_t>(size_ + more_items, never_used_) - never_used_) * item_bytes_;
  }

 private:
  bool map_slab() noexcept;
  size_t slab_bytes() const noexcept;

  const size_t item_bytes_;
  Budget* const budget_;
  const uint32_t shift_;
  const uint32_t mask_;
  Array<char*> slabs_;
  size_t slab_count_ = 0;
  uint32_t never_used_ = 0;
  // Each item has a bit that is set while it is free, and a stack lists the words that have one. A
  // list through the items themselves would cost every take() a cache miss that nothing can hide.
  Array<uint64_t> free_bits_;
  Array<uint32_t> free_words_;
  size_t free_word_count_ = 0;
  size_t size_ = 0;
};

}  // namespace stepwire
