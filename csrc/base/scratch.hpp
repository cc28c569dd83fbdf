// Working arrays that are kept from one step to the next, because fresh memory costs a page fault
// for every 4 KiB. They are counted in a budget, and freed once steps stop needing them.
#pragma once

#include <utility>

#include "base/array.hpp"
#include "base/budget.hpp"

namespace stepwire {

// A Scratch keeps track of one owner's arrays, and must be declared before them.
class Scratch {
 public:
  template <class T>
  class Of;

  Scratch() = default;
  Scratch(const Scratch&) = delete;

  // Frees the arrays, and counts later ones in `budget`, which may be null.
  void count_in(Budget* budget) noexcept {
    for (Bytes* each = first_; each; each = each->next_) each->release();
    budget_ = budget;
  }

  // Frees each array of which less than half was asked for since the last call. True if any was.
  bool trim() noexcept {
    bool freed = false;
    for (Bytes* each = first_; each; each = each->next_) {
      if (std::exchange(each->wanted_, 0) >= each->bytes_.capacity() / 2) continue;
      each->release();
      freed = true;
    }
    return freed;
  }

 private:
  class Bytes {
   public:
    explicit Bytes(Scratch* owner) noexcept
        : owner_(owner), next_(std::exchange(owner->first_, this)) {}
    ~Bytes() { release(); }

   protected:
    bool reserve_bytes(size_t count, size_t kept) noexcept {
      wanted_ = std::max(wanted_, count);
      const size_t before = bytes_.capacity();
      if (count <= before && before) return true;
      Budget* const budget = owner_->budget_;
      if (budget && !budget->has_room(count - before)) return false;
      if (!bytes_.reserve(count, kept)) return false;
      if (budget) budget->scratch += bytes_.capacity() - before;
      return true;
    }

    Array<char> bytes_;

   private:
    friend Scratch;

    void release() noexcept {
      if (owner_->budget_) owner_->budget_->scratch -= bytes_.capacity();
      bytes_.release();
    }

    Scratch* const owner_;
    Bytes* const next_;
    size_t wanted_ = 0;
  };

  Budget* budget_ = nullptr;
  Bytes* first_ = nullptr;
};

// An Array whose memory a Scratch counts and trims.
template <class T>
class Scratch::Of : Scratch::Bytes {
  static_assert(std::is_trivially_copyable_v<T>);

 public:
  using Bytes::Bytes;

  [[nodiscard]] bool reserve(size_t count, size_t kept = 0) noexcept {
    return reserve_bytes(std::max(count * sizeof(T), kCacheLineBytes), kept * sizeof(T));
  }
  T* data() const noexcept { return reinterpret_cast<T*>(bytes_.data()); }
  T& operator[](size_t i) const noexcept { return data()[i]; }
};

}  // namespace stepwire
