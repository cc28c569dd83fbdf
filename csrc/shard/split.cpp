#include "shard/split.hpp"

#include <algorithm>
#include <numeric>

#include "base/hash.hpp"
#include "merge/distinct.hpp"
#include "shard/partition.hpp"

namespace stepwire {

void split_keys(const TableSplit& split, uint32_t shards, bool by_hash, bool finds_repeats,
                uint32_t* room) noexcept {
  static const uint64_t salt = fresh_salt();
  const auto [count, given, keys, starts, places, is_repeat] = split;
  if (finds_repeats) {
    find_firsts(given, count, salt, places, room);
  } else {
    std::iota(places, places + count, 0);
  }
  uint32_t *const firsts = room, *const slots = room + count + 1;
  size_t distinct = 0;
  for (size_t i = 0; i < count; ++i) {
    firsts[distinct] = i;
    distinct += !(is_repeat[i] = places[i] != i);
  }

  std::fill_n(starts, shards + 1, 0);
  if (shards == 1) {
    starts[1] = distinct;
    for (size_t n = 0; n < distinct; ++n) keys[slots[firsts[n]] = n] = given[firsts[n]];
  } else {
    for (size_t n = 0; n < distinct; ++n)
      ++starts[slots[firsts[n]] = shard_of(given[firsts[n]], shards, by_hash)];
    std::partial_sum(starts, starts + shards + 1, starts);
    // Each shard fills from its end, which leaves its counter at its start.
    for (size_t n = distinct; n--;) {
      uint32_t& slot = slots[firsts[n]];
      keys[slot = --starts[slot]] = given[firsts[n]];
    }
  }
  for (size_t i = 0; i < count; ++i) places[i] = slots[places[i]];
}

}  // namespace stepwire
