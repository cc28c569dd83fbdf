#include "shard/partition.hpp"

#include <algorithm>
#include <cstring>

namespace stepwire {

void partition(const uint64_t* keys, size_t count, uint32_t shards, bool by_hash, uint64_t* grouped,
               uint32_t* positions, size_t* starts) noexcept {
  std::fill_n(starts, shards + 1, 0);
  for (size_t i = 0; i < count; ++i) ++starts[shard_of(keys[i], shards, by_hash)];
  for (size_t s = 1; s <= shards; ++s) starts[s] += starts[s - 1];
  // Each shard fills from its end, which leaves its counter at its start.
  for (size_t i = count; i--;) {
    const size_t at = --starts[shard_of(keys[i], shards, by_hash)];
    grouped[at] = keys[i];
    positions[at] = i;
  }
}

void collect_rows(const char* rows, const uint32_t* positions, size_t count, uint32_t dim,
                  char* packed) noexcept {
  const size_t bytes = dim * sizeof(float);
  for (size_t i = 0; i < count; ++i)
    std::memcpy(packed + i * bytes, rows + positions[i] * bytes, bytes);
}

}  // namespace stepwire
