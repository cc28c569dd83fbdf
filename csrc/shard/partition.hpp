// Which shard holds a key, and moving rows between a caller's array and the rows of one shard.
#pragma once

#include <cstddef>
#include <cstdint>

namespace stepwire {

// Sorts keys by shard, keeping their order within each. Shard s gets `grouped[starts[s]]` up to
// `starts[s + 1]`, and `positions` says where each came from. `starts` has `shards + 1` places.
// `keys` is read twice, so it must not be an array that another thread can change.
void partition(const uint64_t* keys, size_t count, uint32_t shards, bool by_hash, uint64_t* grouped,
               uint32_t* positions, size_t* starts) noexcept;

// packed[i] = rows[positions[i]], and its inverse.
void collect_rows(const char* rows, const uint32_t* positions, size_t count, uint32_t dim,
                  char* packed) noexcept;
void spread_rows(const char* packed, const uint32_t* positions, size_t count, uint32_t dim,
                 char* rows) noexcept;

}  // namespace stepwire
