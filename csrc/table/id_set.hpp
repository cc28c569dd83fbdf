#pragma once

#include "table/entries.hpp"

namespace stepwire {

// A bit for each row and each counter of a table. It starts empty.
class IdSet {
 public:
  bool has(Entries::Id id) const noexcept {
    const Bits& bits = kinds_[!Entries::is_row(id)];
    return word_of(id) < bits.size && bits.words[word_of(id)] >> id % 64 & 1;
  }
  // Removes the id, and says whether it was there.
  bool take(Entries::Id id) noexcept {
    if (!has(id)) return false;
    kinds_[!Entries::is_row(id)].words[word_of(id)] &= ~(uint64_t{1} << id % 64);
    return true;
  }

  // Gives the ids' bits this value, and lists the positions of those that had the other. An id that
  // is out of its range is passed over.
  size_t set_all(std::span<const Entries::Id> ids, bool value, uint16_t* changed) noexcept {
    const size_t sizes[] = {kinds_[0].size, kinds_[1].size};
    uint64_t* const words[] = {kinds_[0].words.data(), kinds_[1].words.data()};
    for (const Entries::Id id : ids) {
      if (Entries::is_row(id) && word_of(id) < sizes[0]) __builtin_prefetch(&words[0][word_of(id)]);
    }
    for (size_t i = 0; i < ids.size(); ++i) {
      const size_t kind = !Entries::is_row(ids[i]), at = word_of(ids[i]);
      changed[i] = at < sizes[kind] && (words[kind][at] >> ids[i] % 64 & 1) != value;
    }
    // Listing is a loop of its own, as a store whose place depends on a cache miss stalls the rest.
    size_t listed = 0, count = 0;
    for (size_t i = 0; i < ids.size(); ++i) {
      const size_t differs = changed[i];
      changed[listed] = i;
      listed += differs;
    }
    for (const uint16_t i : std::span(changed, listed)) {
      uint64_t& word = words[!Entries::is_row(ids[i])][word_of(ids[i])];
      if ((word >> ids[i] % 64 & 1) == value) continue;  // The id has come twice.
      word ^= uint64_t{1} << ids[i] % 64;
      changed[count++] = i;
    }
    return count;
  }

  // add(), cover() and copy_from() return false when memory is short.
  [[nodiscard]] bool add(Entries::Id id) noexcept {
    Bits& bits = kinds_[!Entries::is_row(id)];
    if (word_of(id) >= bits.size && !bits.grow(word_of(id) + 1, 0)) return false;
    bits.words[word_of(id)] |= uint64_t{1} << id % 64;
    return true;
  }
  // Extends the set's range to every id of a table, with this value for the new ids.
  [[nodiscard]] bool cover(const Entries& entries, bool value) noexcept {
    return kinds_[0].grow(entries.row_ids() / 64 + 1, -uint64_t{value}) &&
           kinds_[1].grow(entries.counter_ids() / 64 + 1, -uint64_t{value});
  }
  [[nodiscard]] bool copy_from(const IdSet& other) noexcept {
    for (size_t kind = 0; kind < 2; ++kind) {
      const Bits& source = other.kinds_[kind];
      if (!kinds_[kind].words.reserve(source.size)) return false;
      std::copy_n(source.words.data(), kinds_[kind].size = source.size, kinds_[kind].words.data());
    }
    return true;
  }

  void swap(IdSet* other) noexcept {
    for (size_t kind = 0; kind < 2; ++kind) {
      kinds_[kind].words.swap(&other->kinds_[kind].words);
      std::swap(kinds_[kind].size, other->kinds_[kind].size);
    }
  }
  void release() noexcept { IdSet().swap(this); }
  size_t bytes() const noexcept { return (kinds_[0].size + kinds_[1].size) * sizeof(uint64_t); }

 private:
  struct Bits {
    bool grow(size_t wanted, uint64_t word) noexcept {
      if (wanted > size && !words.reserve(wanted, size)) return false;
      for (; size < wanted; ++size) words[size] = word;
      return true;
    }

    Array<uint64_t> words;
    size_t size = 0;
  };

  static size_t word_of(Entries::Id id) noexcept { return (id & INT32_MAX) / 64; }

  Bits kinds_[2];
};

}  // namespace stepwire
