#include "merge/distinct.hpp"

#include <bit>
#include <cstring>

#include "base/hash.hpp"

namespace stepwire {

// The keys write their positions into a hash table, last key first, so each slot ends with the
// first that leads to it. That settles every key that is equal to that one. The others go round
// again with another hash. It takes no branch that depends on a key.
void find_firsts(const uint64_t* keys, size_t count, uint64_t salt, uint32_t* firsts,
                 uint32_t* room) noexcept {
  uint32_t *const unsettled = room, *const slots = room + count;
  const auto settle = [&](size_t size, auto position) {
    const uint64_t factor = mix64(salt += kGolden64) | 1;
    const int shift = 64 - std::bit_width(size | 1);
    for (size_t i = size; i--;) slots[keys[position(i)] * factor >> shift] = position(i);
    for (size_t i = 0; i < size; ++i)
      firsts[position(i)] = slots[keys[position(i)] * factor >> shift];
    size_t left = 0;
    for (size_t i = 0; i < size; ++i) {
      const size_t at = position(i);
      unsettled[left] = at;
      left += keys[firsts[at]] != keys[at];
    }
    return left;
  };
  // The zeros are not needed, but writing them is the quickest way to bring the table into cache.
  std::memset(slots, 0, sizeof(uint32_t) << std::bit_width(count | 1));
  size_t left = settle(count, [](size_t i) { return i; });
  while (left) left = settle(left, [unsettled](size_t i) { return unsettled[i]; });
}

size_t keep_distinct(uint64_t* keys, size_t count, uint32_t* places, uint32_t* room) noexcept {
  static const uint64_t salt = fresh_salt();
  find_firsts(keys, count, salt, places, room);
  size_t distinct = 0;
  for (size_t i = 0; i < count; ++i) {
    // Each key is written as a new one, and then takes the place of its first, which may be itself.
    const uint32_t first = places[i];
    keys[distinct] = keys[i];
    places[i] = distinct;
    places[i] = places[first];
    distinct += first == i;
  }
  return distinct;
}

}  // namespace stepwire
