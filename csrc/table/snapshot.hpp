#pragma once

#include "table/changed_keys.hpp"
#include "table/pre_images.hpp"

namespace stepwire {

// Goes once through a table's entries as they are now, a part at a time, while the table goes on
// changing. An entry that has yet to be read leaves a pre-image before its first change.
//
// Only the thread that owns the table may use a snapshot, and the table must outlive it.
class Snapshot final : Watcher {
 public:
  // `weights_only` leaves out slots and counters. With `since`, the snapshot is a delta of those
  // keys. If it `empties` that list, call recycle() once all has been read.
  Snapshot(Table* table, bool weights_only, ChangedKeys* since = nullptr,
           bool empties = false) noexcept;
  ~Snapshot();

  // A snapshot fails when memory is short, and is then of no more use.
  bool has_failed() const noexcept { return has_failed_; }
  bool is_finished() const noexcept { return is_scanned() && !pre_images_.size(); }
  size_t rows() const noexcept { return rows_; }  // The count is the whole table's.
  size_t pre_image_bytes() const noexcept { return pre_images_.bytes(); }

  // Goes back to before the table's last step, which is undoable. Nothing may have changed since.
  void rewind() noexcept;
  // Makes the snapshot a delta. Give the base's entries, then each later delta's, before select().
  void compare(const uint64_t* keys, const uint64_t* fingerprints, size_t count) noexcept;

  // Chooses up to `entries` more, and sets the part's three counts. It looks at only so many that
  // it may find none. Deleted keys come first, so that a load frees memory before it needs more.
  void select(size_t entries, Part* part) noexcept;
  // Fills the columns with what select() chose. The table must not change in between.
  void copy(const Part& part) noexcept;
  void recycle(ChangedKeys* emptied) noexcept;

 private:
  using Id = Entries::Id;
  struct Chosen {
    uint64_t key;
    const float* row;
    uint32_t count, stamp;
  };

  void will_change(std::span<const uint64_t> keys, const Id* ids) noexcept override;
  void will_free(uint64_t key, Id id) noexcept override { will_change({&key, 1}, &id); }
  void has_placed(uint64_t, Id id) noexcept override { pending_.take(id); }

  bool begin_delta(ChangedKeys* since, bool empties) noexcept;
  // Whether an entry that has not changed belongs in the snapshot.
  bool wants(Id id) const noexcept;
  Chosen describe(uint64_t key, Id id) const noexcept;
  int64_t touched(uint32_t stamp) const noexcept;
  void keep_pre_image(const Chosen& entry) noexcept;
  void set_gone(uint64_t key, bool is_gone) noexcept;
  bool is_scanned() const noexcept;
  size_t list_next(uint64_t* keys, Id* ids) const noexcept;
  void choose(const Chosen& entry, Part* part) noexcept;

  Table& table_;
  Entries& entries_;
  const bool weights_only_, is_listed_;
  const size_t dim_, row_floats_;
  int64_t clock_;
  size_t rows_, counted_bytes_ = 0;
  bool has_failed_ = false, has_begun_ = false, is_delta_ = false, has_stale_ids_ = false;

  IdSet pending_;    // These entries are as they were, and have yet to be read.
  IdSet unchanged_;  // The base has these entries as they were.
  PreImages pre_images_;
  Budget unlimited_;
  Index gone_{&unlimited_};  // Keys that the base has, and the snapshot does not.

  Array<ChangedKeys::Changed> listed_;
  size_t listed_count_ = 0;
  size_t next_ = 0;  // A segment of the index, or a place in `listed_`.
  size_t next_gone_ = 0;
  bool has_passed_end_ = false;
  Array<Chosen> chosen_rows_, chosen_counters_;
  Array<uint64_t> deleted_;
  size_t chosen_pre_images_ = 0;
};

}  // namespace stepwire
