#pragma once

#include "kernels/kernels.hpp"
#include "merge/merge.hpp"
#include "table/admission.hpp"
#include "table/digest.hpp"
#include "table/entries.hpp"
#include "table/part.hpp"
#include "table/storage.hpp"
#include "table/undo.hpp"

namespace stepwire {

struct TableSettings {
  uint32_t dim;
  Optimizer optimizer;
  Initializer initializer;
  Admission admission;
  uint32_t evict_after;  // With 0, entries never expire.
};

enum class StepResult { kReserved, kNoMemory, kNotFinite };

// Maps 64-bit keys to rows, and grows as keys appear. One thread uses it, the owner of its storage.
class Table {
 public:
  // The table starts empty, after `clock` steps. `storage` must outlive it.
  Table(const TableSettings& settings, int64_t clock, Storage* storage) noexcept;

  // multi_table.hpp makes pulls and steps of these stages, in this order. A helper thread may run
  // locate(), gather(), look_up() and write_step(), beside the same stage of other tables.
  void locate(const uint64_t* keys, size_t count, Entries::Id* ids) const noexcept;
  void remember(const uint64_t* keys, const Entries::Id* ids, size_t count, bool is_pull) noexcept {
    storage_->lookups.remember(&pulls_, keys, ids, count, is_pull);
  }
  bool remembers_pulls() const noexcept { return storage_->lookups.has_pulls(pulls_); }
  void gather(const uint64_t* keys, const Entries::Id* ids, size_t count, bool initial,
              char* out) const noexcept;

  // Sums that a client can change may be read only once. Unless this holds, make them private.
  bool can_read_shared(const Merged& merge, const Step& step) const noexcept;
  [[nodiscard]] StepResult check_step(const Merged& merge, const Step& step) noexcept;
  // Says where the table's stretches of the storage's arrays start.
  void place_change(size_t first_key, size_t first_row) noexcept;
  // Finds each key's row, or plans its arrival. Without a step, every key is admitted.
  void look_up(const Merged& merge, const Step* step) noexcept;
  // Adds the least that the arrivals need to `*bytes`, and says whether the budget has that much.
  [[nodiscard]] bool has_room(const Merged& merge, const Step* step, size_t* bytes) noexcept;
  [[nodiscard]] bool take_memory(const Merged& merge, const Step* step) noexcept;
  void write_step(const Merged& merge, const Step& step) noexcept;
  void end_step() noexcept;
  // Gives up a step that some table has refused.
  void cancel_step(bool has_taken_memory) noexcept;

  // Undoes the last step, which was `undoable`, as UndoRecord::apply() does.
  [[nodiscard]] bool undo_step() noexcept;
  // Gives the record a part, as UndoRecord::add() does.
  [[nodiscard]] bool restore_undo(const Part& part) noexcept;
  UndoRecord& undo_record() noexcept { return undo_; }
  // After kNotFinite, returns a key whose weights or slots would have become NaN or infinite.
  uint64_t overflowed_key() const noexcept { return overflowed_key_; }
  // An assign makes each key's row new, with the weights that Merge::keep_last() has listed, and
  // the slots if those follow them. Without `replace`, a live row stays as it is, and with
  // `keeps_slots` its slots do, but for those that stand for its weights.
  // reserve_assign() returns false when memory is short.
  [[nodiscard]] bool reserve_assign(const Merged& rows) noexcept;
  void write_assign(const Merged& rows, bool replace, bool keeps_slots = false) noexcept;
  // After memory was short, at least this many more bytes were needed.
  size_t bytes_wanted() const noexcept { return bytes_wanted_; }
  void erase(const uint64_t* keys, size_t count) noexcept;
  // Takes a part of a checkpoint, whose entries were touched no later than now. Returns false when
  // memory is short, and the table is then fit only to be destroyed. If `mostly_known`, it first
  // looks for rows to write over.
  [[nodiscard]] bool restore(const Part& part, bool mostly_known = false) noexcept;
  // Takes empty steps, as Entries::catch_up() does. Call it before restoring parts from that clock.
  [[nodiscard]] bool catch_up(int64_t clock, size_t arrivals) noexcept;

  Storage* storage() const noexcept { return storage_; }
  size_t size() const noexcept { return entries_.live_rows(); }
  size_t bytes() const noexcept { return entries_.bytes() + undo_.bytes(); }
  size_t bytes_for(size_t rows) const noexcept { return entries_.bytes_for(rows); }
  Digest digest() const noexcept;
  Entries& entries() noexcept { return entries_; }
  size_t dim() const noexcept { return settings_.dim; }
  size_t slot_floats() const noexcept { return row_floats_ - settings_.dim; }

  // While version() stays the same, so do the rows.
  uint64_t version() const noexcept { return version_; }

 private:
  void gather_batch(const uint64_t* keys, const Entries::Id* ids, size_t count, bool initial,
                    char* out) const noexcept;
  void raise_peak(const Part& part, size_t begin, size_t end) noexcept;
  // This table's stretches of the storage's arrays.
  Entries::Id* found() const noexcept { return &storage_->found[first_key_]; }
  float** targets() const noexcept { return &storage_->targets[first_key_]; }
  std::span<Entries::Arrival> arrivals() const noexcept {
    return {&storage_->arrivals[first_key_], arrived_};
  }
  // Applies the step to copies of its rows, to see whether they stay finite.
  StepResult rehearse(const Merged& merge, const Step& step) noexcept;
  // Points the storage's targets at the row of each unique key, or at null if it is to have none.
  void create_rows(const Merged& merge, bool in_step) noexcept;
  void find_targets(const Merged& merge, const Entries::Id* recalled) noexcept;
  void find_rest(const uint64_t* keys, size_t count, Entries::Id* ids) const noexcept;
  bool reserve_stored() noexcept;
  size_t plan_arrivals(const uint64_t* keys, size_t count, const Step* step) noexcept;
  bool insert(const Part& part, bool mostly_known) noexcept;
  void fill_rows(const Part& part, const Entries::Id* ids, size_t begin, size_t end) noexcept;
  void initialize(uint64_t key, float* row) const noexcept;
  void reset_slots(float* row) const noexcept;
  void raise_peak(Magnitude stored) noexcept;

  const TableSettings settings_;
  Storage* const storage_;
  const size_t row_floats_;
  Entries entries_;
  UndoRecord undo_;
  Lookups::Chain pulls_;
  uint64_t version_ = 0;
  size_t bytes_wanted_ = 0;
  uint64_t overflowed_key_ = 0;
  std::atomic<Magnitude> peak_;  // What cannot_overflow() takes as `stored`. It never falls.
  size_t first_key_ = 0, first_row_ = 0, arrived_ = 0;  // The change being made lies here.
};

}  // namespace stepwire
