#pragma once

#include <span>

#include "table/census.hpp"
#include "table/index.hpp"
#include "table/slabs.hpp"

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
    uint32_t position;  // For the caller.
    uint32_t count;     // Its counter's value, or 0 for a row.
    Id before;
    Id after;  // Set by reserve().
  };

  // `evict_after` is 0 if entries never expire.
  Entries(size_t row_floats, uint32_t evict_after, int64_t clock, Budget* budget) noexcept;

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
  // 0 unless it is a live counter.
  uint32_t count(Id id) const noexcept {
    return id == kAbsent || is_row(id) || expired(id) ? 0 : counter(id)->count;
  }

  // Finds memory for all the arrivals, whose keys are unique, or for none.
  [[nodiscard]] bool reserve(std::span<Arrival> arrivals) noexcept;
  // Cannot fail. New rows are left unset. `in_step`: they belong to the step that advance() ends.
  void settle(std::span<const Arrival> arrivals, bool in_step) noexcept;
  // Restarts a live entry's time.
  void touch(Id id, bool in_step) noexcept;
  // Ends a step, and reclaims enough to keep up with its arrivals.
  void advance(size_t arrivals) noexcept;
  // True if there was anything to reclaim.
  bool reclaim_all() noexcept;
  void erase(uint64_t key) noexcept;

  // The clock just after a live entry was last touched. Only where entries can expire.
  int64_t touched(Id id) const noexcept { return row_census_.clock_of(*stamp(id)); }

  // Entries of one kind from a checkpoint. Each replaces what its key had.
  struct Saved {
    size_t size;
    const uint64_t* keys;
    const uint32_t* counts;  // Null for rows.
    const int64_t* touched;  // Null where entries never expire.
  };
  // They are restored in stages, of which link() may run beside the filling of their rows. After a
  // false, when memory is short, the entries are fit only to be destroyed.
  // Finds memory for each, or gives it kAbsent if it has expired by now.
  [[nodiscard]] bool allot(const Saved& saved, Id* ids) noexcept;
  [[nodiscard]] bool link(const Saved& saved, const Id* ids, Id* replaced) noexcept;
  void enlist(const Saved& saved, const Id* ids, const Id* replaced) noexcept;

  bool evicts() const noexcept { return evicts_; }
  size_t live_rows() const noexcept { return evicts_ ? row_census_.alive() : rows_.size(); }
  size_t bytes() const noexcept { return rows_.bytes() + counters_.bytes() + index_.bytes(); }
  // At least this many more bytes are needed for these arrivals.
  size_t bytes_needed(std::span<const Arrival> arrivals) const noexcept;

  // Every entry is in one part. Writes a part's keys and ids, and returns how many there are.
  static constexpr size_t kPartEntriesMax = Index::kSegmentEntriesMax;
  size_t parts() const noexcept { return index_.segment_count(); }
  size_t list(size_t part, uint64_t* keys, Id* ids) const noexcept {
    return index_.list(part, 0, Index::kSegmentBuckets, keys, ids);
  }

 private:
  static constexpr Id kCounterBit = Id{1} << 31;
  struct Counter {
    uint32_t count, stamp;
  };

  static bool is_row(Id id) noexcept { return !(id & kCounterBit); }
  static bool reuses(const Arrival& arrival) noexcept {
    return arrival.before != kAbsent && is_row(arrival.before) == (arrival.count == 0);
  }
  Counter* counter(Id id) const noexcept { return counters_.at<Counter>(id & ~kCounterBit); }
  // A row's stamp follows its floats, where entries can expire.
  uint32_t* stamp(Id id) const noexcept {
    return is_row(id) ? rows_.at<uint32_t>(id) + row_floats_ : &counter(id)->stamp;
  }
  bool expired(Id id) const noexcept { return evicts_ && row_census_.expired(*stamp(id)); }
  void prefetch(Id id) const noexcept {
    if (id != kAbsent && (evicts_ || !is_row(id))) stepwire::prefetch(stamp(id));
  }
  Census& census(Id id) noexcept { return is_row(id) ? row_census_ : counter_census_; }
  bool has_garbage() const noexcept {
    return evicts_ &&
           rows_.size() + counters_.size() > row_census_.alive() + counter_census_.alive();
  }

  bool allocate(Arrival& arrival) noexcept;
  void free(Id id) noexcept;
  void enrol(Id id, bool in_step) noexcept;
  void sweep(size_t buckets) noexcept;

  const size_t row_floats_;
  const bool evicts_;
  Budget* const budget_;
  Index index_;
  Slabs rows_;
  Slabs counters_;
  Census row_census_;
  Census counter_census_;
  size_t next_to_sweep_ = 0;  // A bucket, counted over all segments.
};

}  // namespace stepwire
