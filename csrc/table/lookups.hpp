#pragma once

#include "merge/merge.hpp"
#include "table/entries.hpp"

namespace stepwire {

// What the pulls since each table last changed have found. A rank nearly always commits the keys
// that it pulled, in the same order, and then the step need not look for them again. Where nobody
// has pulled, the chunks that arrive early are looked up and remembered in the same way.
class Lookups {
 public:
  // The last counter that there can be has this id too, and is then only looked up again.
  static constexpr Entries::Id kUnknown = Entries::kAbsent - 1;

  // Each table keeps a chain of its pulls.
  struct Chain {
    uint64_t generation = 0;  // The chain is empty unless this is the present generation.
    size_t last = 0;
    bool has_pulls = false;  // A chain without pulls has only chunks.
  };

  explicit Lookups(Scratch* scratch) noexcept : keys_(scratch), ids_(scratch), pulls_(scratch) {}

  // Does nothing if memory is short.
  void remember(Chain* chain, const uint64_t* keys, const Entries::Id* ids, size_t count,
                bool is_pull) noexcept;
  bool has_room(size_t keys, size_t pulls) const noexcept {
    return size() + keys <= kKeysMax && pull_count_ + pulls <= kPullsMax;
  }
  bool has_pulls(Chain chain) const noexcept {
    return chain.generation == generation_ && chain.has_pulls;
  }
  // Writes an id for each row of the chunks, or kUnknown. Returns false if none is known.
  // Several threads may call it at once.
  bool recall(Chain chain, std::span<const Rows> chunks, Entries::Id* ids) const noexcept;
  void forget(Chain* chain) noexcept;
  void forget_all() noexcept;

 private:
  // A key takes 12 bytes. The cap bounds what tables that are only read keep, and a pull's search.
  static constexpr size_t kKeysMax = size_t{4} << 20;
  static constexpr size_t kPullsMax = kKeysMax / 16;
  static constexpr size_t kNone = SIZE_MAX;

  // Some of keys_ and ids_.
  struct Range {
    size_t start, end;
  };
  struct Pull {
    Range range;
    size_t earlier;  // The table's pull before this one, or kNone.
  };

  size_t size() const noexcept { return pull_count_ ? pulls_[pull_count_ - 1].range.end : 0; }
  bool starts_with(Range range, const Rows& chunk) const noexcept;
  // Returns the table's keys from the pull that starts as the chunk does, or an empty range.
  Range find(Chain chain, const Rows& chunk) const noexcept;

  Scratch::Of<uint64_t> keys_;
  Scratch::Of<Entries::Id> ids_;
  Scratch::Of<Pull> pulls_;
  size_t pull_count_ = 0, chains_ = 0;
  uint64_t generation_ = 1;
};

}  // namespace stepwire
