// Which shard holds a key, and taking one shard's rows out of an array.
#pragma once

#include <cstddef>
#include <cstdint>

#include "base/hash.hpp"

namespace stepwire {

inline uint32_t shard_of(uint64_t key, uint32_t shards, bool by_hash) noexcept {
  return by_hash ? (mix64(key) >> 32) * shards >> 32 : key % shards;
}

// Sorts keys by shard, keeping their order within each. Shard s gets `grouped[starts[s]]` up to
// `starts[s + 1]`, and `positions` says where each came from. `starts` has `shards + 1` places.
// `keys` is read twice, so it must not be an array that another thread can change.
void partition(const uint64_t* keys, size_t count, uint32_t shards, bool by_hash, uint64_t* grouped,
               uint32_t* positions, size_t* starts) noexcept;

// packed[i] = rows[positions[i]].
void collect_rows(const char* rows, const uint32_t* positions, size_t count, uint32_t dim,
                  char* packed) noexcept;

}  // namespace stepwire
