// Splits one table's keys of a call among the shards, so that each distinct key travels once.
#pragma once

#include <cstddef>
#include <cstdint>

namespace stepwire {

struct TableSplit {
  size_t count;
  uint64_t* given;   // The call's keys, which nothing may change during split_keys().
  uint64_t* keys;    // The keys that travel, by shard and then in order of first appearance.
  size_t* starts;    // Where each shard's keys start, and the last one's end.
  uint32_t* places;  // Where each given key is among those that travel.
  bool* is_repeat;   // Whether an earlier key has that place too.
};

// Fills the last four arrays. Without `finds_repeats`, every key travels. `room` has
// search_words(count) words.
void split_keys(const TableSplit& split, uint32_t shards, bool by_hash, bool finds_repeats,
                uint32_t* room) noexcept;

}  // namespace stepwire
