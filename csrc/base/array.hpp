#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdlib>
#include <cstring>
#include <type_traits>

namespace stepwire {

inline constexpr size_t kCacheLineBytes = 64;
inline constexpr size_t kHugePageBytes = size_t{2} << 20;

constexpr size_t round_up(size_t n, size_t unit) noexcept { return (n + unit - 1) / unit * unit; }

// Growable storage that reports failure instead of throwing, and leaves new items unset.
// The items start on a cache line.
template <class T>
class Array {
  static_assert(std::is_trivially_copyable_v<T>);

 public:
  Array() = default;
  Array(const Array&) = delete;
  Array& operator=(const Array&) = delete;
  ~Array() { std::free(items_); }

  // Makes room for `count` items, of which the first `kept` keep their values.
  [[nodiscard]] bool reserve(size_t count, size_t kept = 0) noexcept {
    if (count <= capacity_ && items_) return true;
    const size_t capacity = std::max({count, capacity_ + capacity_ / 2, size_t{1}});
    void* grown =
        std::aligned_alloc(kCacheLineBytes, round_up(capacity * sizeof(T), kCacheLineBytes));
    if (!grown) return false;
    if (kept) std::memcpy(grown, items_, kept * sizeof(T));
    std::free(items_);
    items_ = static_cast<T*>(grown);
    capacity_ = capacity;
    return true;
  }

  void swap(Array* other) noexcept {
    std::swap(items_, other->items_);
    std::swap(capacity_, other->capacity_);
  }
  void release() noexcept {
    std::free(items_);
    items_ = nullptr;
    capacity_ = 0;
  }

  T* data() const noexcept { return items_; }
  size_t capacity() const noexcept { return capacity_; }
  T& operator[](size_t i) const noexcept { return items_[i]; }

 private:
  T* items_ = nullptr;
  size_t capacity_ = 0;
};

}  // namespace stepwire
