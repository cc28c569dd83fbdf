#pragma once

#include "merge/merge.hpp"
#include "table/entries.hpp"

namespace stepwire {

// What the pulls since a table last changed have found. A rank nearly always commits the keys that
// it pulled, in the same order, and then the step need not look for them again.
class Lookups {
 public:
  // Does nothing if it is not worth it, or memory is short.
  void remember(const uint64_t* keys, const Entries::Id* ids, size_t count) noexcept;
  // An id for each row of the chunks, with kAbsent also where it is unknown. Null if none is known.
  const Entries::Id* recall(std::span<const Rows> chunks) noexcept;
  void forget() noexcept { size_ = pull_count_ = 0; }

 private:
  // Fewer keys than this are still in the cache when their step comes.
  static constexpr size_t kPullKeysMin = 1024;
  // 12 bytes each. This bounds what a table that is only read keeps, and the search for a pull.
  static constexpr size_t kKeysMax = size_t{2} << 20;

  // Where the chunk's keys are among ours, trying `guess` first. `size_` if nowhere.
  size_t match(const Rows& chunk, size_t guess) const noexcept;

  Array<uint64_t> keys_;
  Array<Entries::Id> ids_;
  size_t size_ = 0;
  Array<size_t> pull_starts_;
  size_t pull_count_ = 0;
  Array<Entries::Id> recalled_;
};

}  // namespace stepwire
