#pragma once

#include "table/part.hpp"
#include "table/table.hpp"

namespace stepwire {

// Goes once through a table's live entries, a part at a time. Any one thread may use it, while
// nothing changes the table.
class Dump {
 public:
  explicit Dump(const Table& table) noexcept;

  // Makes it a delta. Give it the entries of the base, then of each later delta, before select().
  // False when memory is short.
  [[nodiscard]] bool compare(const uint64_t* keys, const uint64_t* fingerprints,
                             size_t count) noexcept;

  // Chooses up to `entries` more, and sets the part's three counts, which are all 0 at the end.
  // Deleted keys come first, so that a load frees memory before it needs more.
  [[nodiscard]] bool select(size_t entries, Part* part) noexcept;
  // Fills the columns with what select() chose.
  void copy(const Part& part) const noexcept;

 private:
  struct Chosen {
    uint64_t key;
    Entries::Id id;
  };

  // Lists the next segment, of gone_ and then of the table. False after the last.
  bool refill() noexcept;
  uint64_t fingerprint_of(Entries::Id id, const float* row) const noexcept;
  bool mark(Entries::Id id, bool unchanged) noexcept;
  bool is_unchanged(Entries::Id id) const noexcept;

  const Entries& entries_;
  const size_t dim_, slot_floats_;

  Array<uint8_t> unchanged_;  // A bit for each id.
  size_t unchanged_bytes_ = 0;
  Budget unlimited_;
  Index gone_{&unlimited_};  // Keys that the base has, and the table does not.

  size_t next_segment_ = 0;
  uint64_t listed_keys_[Entries::kPartEntriesMax];
  Entries::Id listed_ids_[Entries::kPartEntriesMax];
  size_t listed_ = 0, taken_ = 0;
  Array<Chosen> rows_, counters_;
  Array<uint64_t> deleted_;
};

}  // namespace stepwire
