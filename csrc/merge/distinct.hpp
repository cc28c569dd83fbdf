// Finds the distinct keys of a list, by a hash and in order of first appearance.
#pragma once

#include <cstddef>
#include <cstdint>

namespace stepwire {

// The working memory of a search among so many keys, in words.
constexpr size_t search_words(size_t count) noexcept { return 3 * count + 2; }

// Writes, for each key, the first position that has it. `salt` keeps any set of keys from being
// slow.
void find_firsts(const uint64_t* keys, size_t count, uint64_t salt, uint32_t* firsts,
                 uint32_t* room) noexcept;

// Moves the distinct keys to the front, and returns how many there are. Writes where each key went.
size_t keep_distinct(uint64_t* keys, size_t count, uint32_t* places, uint32_t* room) noexcept;

}  // namespace stepwire
