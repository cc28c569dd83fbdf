#pragma once

#include "table/entries.hpp"
#include "table/part.hpp"

namespace stepwire {

// What a table's entries were before its last step, for each key of that step. Its memory is
// counted in the budget as the table's own is.
class UndoRecord {
 public:
  UndoRecord(Entries* entries, size_t dim, size_t row_floats, Budget* budget) noexcept
      : entries_(*entries), dim_(dim), row_floats_(row_floats), budget_(budget) {}
  UndoRecord(const UndoRecord&) = delete;
  ~UndoRecord() { release(); }

  // Empties the record, since the step can no longer be undone. release() also frees its memory.
  void confirm() noexcept;
  void release() noexcept;
  size_t bytes() const noexcept { return capacity_ * entry_bytes(); }

  // Makes room in an empty record for a step of so many keys. Returns false when memory is short.
  [[nodiscard]] bool reserve(size_t keys) noexcept;
  size_t bytes_needed(size_t keys) const noexcept {
    return (std::max(keys, capacity_) - capacity_) * entry_bytes();
  }
  // Notes what a step's keys have, before the step writes. `rows` has each one's live row, or null.
  // Returns the place for copies of those rows, which the update makes as it reads them.
  float* begin(std::span<const uint64_t> keys, const Entries::Id* ids, float* const* rows,
               std::span<const Entries::Arrival> arrivals) noexcept;
  // An undo leaves this key alone, because it has been assigned or deleted since the step.
  void take_out(uint64_t key) noexcept;

  // Undoes the step. After a false, when memory is short, the table is of no use until another
  // call has succeeded.
  [[nodiscard]] bool apply() noexcept;

  // Calls visit(key, count, stamp, row) for what each key had: a row, a counter, or neither.
  template <class Visit>
  void visit(Visit visit) const noexcept {
    for (size_t i = 0; i < size_; ++i) {
      if (had_[i] == kUnchanged) continue;
      const bool had_any = had_[i] != kNothing;
      visit(keys_[i], had_any ? had_[i] : 0, had_any && entries_.evicts() ? stamps_[i] : 0,
            had_[i] == kRow ? &rows_[i * row_floats_] : nullptr);
    }
  }

  // The record as parts of a checkpoint, whose deleted keys are those that the step created.
  // complete() adds the entries that expired in the step, which are otherwise left in the table.
  // complete() and add() return false when memory is short.
  [[nodiscard]] bool complete() noexcept;
  size_t size() const noexcept { return size_; }
  // Sets the part's three counts, for the entries from `first` to before `end`.
  void count(size_t first, size_t end, Part* part) const noexcept;
  void copy(size_t first, size_t end, const Part& part) const noexcept;
  [[nodiscard]] bool add(const Part& part) noexcept;

 private:
  // Any other value of `had_` is a counter's.
  static constexpr uint32_t kRow = 0, kNothing = UINT32_MAX, kUnchanged = UINT32_MAX - 1;

  size_t entry_bytes() const noexcept {
    return sizeof(uint64_t) + 3 * sizeof(uint32_t) + row_floats_ * sizeof(float);
  }
  bool grow(size_t capacity) noexcept;
  float* append(uint64_t key, uint32_t had, uint32_t stamp) noexcept;

  Entries& entries_;
  const size_t dim_, row_floats_;
  Budget* const budget_;
  size_t size_ = 0, capacity_ = 0;
  Array<uint64_t> keys_;
  Array<uint32_t> had_;
  Array<uint32_t> stamps_;
  Array<float> rows_;
  Array<uint32_t> by_key_;  // Positions, which are sorted when take_out() first needs them.
  size_t sorted_ = 0;
  bool is_complete_ = false, has_retreated_ = false;
};

}  // namespace stepwire
