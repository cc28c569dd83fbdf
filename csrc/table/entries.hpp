#pragma once

#include <span>

#include "base/thread_pool.hpp"
#include "table/age_histogram.hpp"
#include "table/index.hpp"
#include "table/slabs.hpp"
#include "table/watcher.hpp"

namespace stepwire {

// What a table keeps for each key, and for how long: a row, or a counter while the key awaits
// admission. An entry that has expired is absent at once, and its memory is reclaimed later.
class Entries {
 public:
  // A row's number, a counter's number with the top bit set, or kAbsent.
  using Id = uint32_t;
  static constexpr Id kAbsent = Index::kAbsent;

  // A key that is about to get a new entry.
  struct Arrival {
    uint64_t key;
    uint32_t position;          // Only the caller uses the position.
    uint32_t count : 31;        // The counter's value, or 0 for a row.
    uint32_t awaits_split : 1;  // Only reserve() uses this flag.
    Id before;
    Id after;  // reserve() sets the new id.
  };

  // `evict_after` is 0 if entries never expire.
  Entries(size_t row_floats, uint32_t evict_after, int64_t clock, Budget* budget) noexcept;
  ~Entries();

  // Returns false when memory is short. A watcher may call unwatch() while it hears of a change.
  [[nodiscard]] bool watch(Watcher* watcher) noexcept;
  void unwatch(Watcher* watcher) noexcept;
  // Tells the watchers, before live rows are written. The other changes tell them by themselves.
  void will_change(std::span<const uint64_t> keys, const Id* ids) noexcept {
    tell([&](Watcher* watcher) { watcher->will_change(keys, ids); });
  }

  static bool is_row(Id id) noexcept { return !(id & kCounterBit); }
  bool is_live(Id id) const noexcept { return !expired(id) || row_ages_.is_ahead(*stamp(id)); }
  // Every id is below the bound for its kind.
  size_t row_ids() const noexcept { return rows_.numbers(); }
  size_t counter_ids() const noexcept { return counters_.numbers(); }
  void prefetch(Id id) const noexcept {
    if (id != kAbsent && (evicts_ || !is_row(id))) stepwire::prefetch(stamp(id));
  }

  // The ids may be of expired entries.
  void find(const uint64_t* keys, size_t count, Id* ids) const noexcept {
    index_.find(keys, count, ids);
  }
  // Calls visit(i, row) for each id in turn, with null where there is no live row.
  template <class Visit>
  void visit_rows(const Id* ids, size_t count, Visit visit) const noexcept {
    constexpr size_t kAhead = 16;
    if (!evicts_) {
      const Slabs::Map rows = rows_.map();
      for (size_t i = 0; i < count; ++i)
        visit(i, is_row(ids[i]) ? rows.at<float>(ids[i]) : nullptr);
      return;
    }
    for (size_t i = 0; i < count; ++i) {
      if (i + kAhead < count) prefetch(ids[i + kAhead]);
      visit(i, is_row(ids[i]) && !expired(ids[i]) ? row(ids[i]) : nullptr);
    }
  }
  float* row(Id id) const noexcept { return rows_.at<float>(id); }
  // Returns 0 unless the id is that of a live counter.
  uint32_t count(Id id) const noexcept {
    return id == kAbsent || is_row(id) || expired(id) ? 0 : counter(id)->count;
  }
  // The counter may have expired.
  uint32_t count_of(Id id) const noexcept { return counter(id)->count; }

  // Finds memory for all the arrivals, whose keys are unique, or for none.
  [[nodiscard]] bool reserve(std::span<Arrival> arrivals, ThreadPool* threads) noexcept;
  // Gives back what reserve() has taken.
  void cancel(std::span<const Arrival> arrivals) noexcept;
  // Places the arrivals, with new rows unset. `in_step` puts them in the step that advance() ends.
  void settle(std::span<const Arrival> arrivals, bool in_step) noexcept;
  // Restarts the time of each id whose row is not null.
  void touch(const Id* ids, float* const* rows, size_t count, bool in_step) noexcept;
  // Ends a step, and reclaims enough to keep up with its arrivals. What expires in an `undoable`
  // step is kept until confirm() or the next step.
  void advance(size_t arrivals, bool undoable) noexcept;
  void confirm() noexcept { row_ages_.confirm(), counter_ages_.confirm(); }
  // Returns true if there was anything to reclaim.
  bool reclaim_all() noexcept;
  void erase(uint64_t key) noexcept;

  // The next four calls are only for entries that can expire. A stamp is the low bits of the clock
  // just after an entry was last touched.
  int64_t clock() const noexcept { return row_ages_.clock_of(row_ages_.now()); }
  uint32_t evict_after() const noexcept { return row_ages_.evict_after(); }
  uint32_t stamp_of(Id id) const noexcept { return *stamp(id); }
  int64_t clock_of(uint32_t stamp) const noexcept { return row_ages_.clock_of(stamp); }

  // Undoing a step takes three calls. retreat() turns the clock back, which revives what expired in
  // the step. put() gives a key a row, with unset floats, or a counter with a `count`, and returns
  // kAbsent when memory is short. finish_retreat() makes whatever else has been touched since the
  // step as old as the clock.
  [[nodiscard]] bool retreat() noexcept;
  Id put(uint64_t key, uint32_t count, uint32_t stamp) noexcept;
  void finish_retreat() noexcept;
  // Calls visit(key, row, count, stamp) for each entry that retreat() would revive. A counter has
  // no row, and a row has a count of 0.
  template <class Visit>
  void visit_revivable(Visit visit) const noexcept {
    if (!revivable()) return;
    visit_all([&](uint64_t key, Id id) {
      if (!is_revivable(id)) return;
      visit(key, is_row(id) ? row(id) : nullptr, is_row(id) ? 0 : counter(id)->count, *stamp(id));
    });
  }
  size_t revivable() const noexcept { return row_ages_.revivable() + counter_ages_.revivable(); }
  size_t revivable_rows() const noexcept { return row_ages_.revivable(); }
  // Takes a copy of a table to that clock, by empty steps or back. False means no memory.
  [[nodiscard]] bool catch_up(int64_t clock, size_t arrivals) noexcept;

  // Entries of one kind from a checkpoint. Each replaces what its key had.
  struct Saved {
    size_t size;
    const uint64_t* keys;
    const uint32_t* counts;  // Rows have null here.
    const int64_t* touched;  // Entries that never expire have null here.
    const Id* found;         // Given the ids from find(), a row that is there keeps its memory.

    bool stays(size_t i) const noexcept { return found && is_row(found[i]); }
  };
  // Saved entries are restored in three stages. allot() finds memory for each, or gives it kAbsent
  // if it has expired by now. link() may run beside the filling of the rows. After a false, when
  // memory is short, the entries are fit only to be destroyed.
  [[nodiscard]] bool allot(const Saved& saved, Id* ids) noexcept;
  [[nodiscard]] bool link(const Saved& saved, const Id* ids, Id* replaced) noexcept;
  void enlist(const Saved& saved, const Id* ids, const Id* replaced) noexcept;

  bool evicts() const noexcept { return evicts_; }
  size_t live_rows() const noexcept { return evicts_ ? row_ages_.alive() : rows_.size(); }
  size_t bytes() const noexcept { return rows_.bytes() + counters_.bytes() + index_.bytes(); }
  // At least this many more bytes are needed for these arrivals.
  size_t bytes_needed(std::span<const Arrival> arrivals) const noexcept;
  // At least this many more bytes are needed to have so many rows in all.
  size_t bytes_for(size_t rows) const noexcept;
  // Whether so many more rows and counters fit within the budget's limit, the index aside.
  bool has_room_for(size_t rows, size_t counters) const noexcept;
  // Brings the budget's `needed` and `index_slack` up to date. Call it after each change.
  void account() noexcept;

  // Every entry is in one segment of the index. list() writes a segment's keys and ids, and returns
  // how many there are.
  static constexpr size_t kSegmentEntriesMax = Index::kSegmentEntriesMax;
  size_t segments() const noexcept { return index_.segment_count(); }
  size_t list(size_t segment, uint64_t* keys, Id* ids) const noexcept {
    return index_.list(segment, 0, Index::kSegmentBuckets, keys, ids);
  }

 private:
  static constexpr Id kCounterBit = Id{1} << 31;
  struct Counter {
    uint32_t count, stamp;
  };

  static bool reuses(const Arrival& arrival) noexcept {
    return arrival.before != kAbsent && is_row(arrival.before) == (arrival.count == 0);
  }
  Counter* counter(Id id) const noexcept { return counters_.at<Counter>(id & ~kCounterBit); }
  // A row's stamp follows its floats, where entries can expire.
  uint32_t* stamp(Id id) const noexcept {
    return is_row(id) ? rows_.at<uint32_t>(id) + row_floats_ : &counter(id)->stamp;
  }
  bool expired(Id id) const noexcept { return evicts_ && row_ages_.expired(*stamp(id)); }
  template <class Tell>
  void tell(Tell tell) noexcept {
    for (size_t n = watcher_count_; n--;) tell(watchers_[n]);
  }
  AgeHistogram& ages(Id id) noexcept { return is_row(id) ? row_ages_ : counter_ages_; }
  bool is_revivable(Id id) const noexcept {
    return (is_row(id) ? row_ages_ : counter_ages_).is_revivable(*stamp(id));
  }
  bool has_garbage() const noexcept {
    const size_t wanted = row_ages_.alive() + counter_ages_.alive() + revivable();
    return evicts_ && rows_.size() + counters_.size() > wanted;
  }
  template <class Visit>
  void visit_all(Visit visit) const noexcept {
    for (size_t segment = 0; segment < segments(); ++segment) {
      uint64_t keys[kSegmentEntriesMax];
      Id ids[kSegmentEntriesMax];
      const size_t count = list(segment, keys, ids);
      for (size_t i = 0; i < count; ++i) visit(keys[i], ids[i]);
    }
  }

  size_t least_bytes(size_t more_rows, size_t more_counters) const noexcept;
  bool stays_recoverable(std::span<const Arrival> arrivals) const noexcept;
  bool allocate(Arrival& arrival) noexcept;
  bool insert(std::span<Arrival> arrivals, ThreadPool* threads) noexcept;
  size_t insert_part(std::span<Arrival> arrivals, size_t part, size_t parts) noexcept;
  void free(Id id) noexcept;
  void remove(uint64_t key, Id id) noexcept;
  void will_free(uint64_t key, Id id) noexcept {
    tell([&](Watcher* watcher) { watcher->will_free(key, id); });
  }
  void has_placed(uint64_t key, Id id) noexcept {
    tell([&](Watcher* watcher) { watcher->has_placed(key, id); });
  }
  void touch(Id id, bool in_step) noexcept;
  void place(const Arrival& arrival, uint32_t stamp) noexcept;
  void sweep(size_t buckets) noexcept;

  const size_t row_floats_;
  const bool evicts_;
  Budget* const budget_;
  Index index_;
  Slabs rows_;
  Slabs counters_;
  AgeHistogram row_ages_;
  AgeHistogram counter_ages_;
  Array<Watcher*> watchers_;
  size_t watcher_count_ = 0;
  size_t next_to_sweep_ = 0;             // A bucket, counted over all segments.
  size_t needed_ = 0, index_slack_ = 0;  // This table's part of the budget's figures.
};

}  // namespace stepwire
