#include "table/entries.hpp"

#include <bit>
#include <utility>

namespace stepwire {
namespace {

constexpr size_t kInsertsAhead = 16;

}  // namespace

Entries::Entries(size_t row_floats, uint32_t evict_after, int64_t clock, Budget* budget) noexcept
    : row_floats_(row_floats),
      evicts_(evict_after != 0),
      budget_(budget),
      index_(budget),
      rows_((row_floats + evicts_) * sizeof(float), budget),
      counters_(sizeof(Counter), budget),
      row_ages_(evict_after, clock),
      counter_ages_(evict_after, clock) {}

Entries::~Entries() {
  tell([](Watcher* watcher) { watcher->lose_track(); });
  // An empty table may end on any thread, and must then leave the budget alone.
  if (!bytes()) return;
  budget_->needed -= needed_;
  budget_->index_slack -= index_slack_;
}

bool Entries::watch(Watcher* watcher) noexcept {
  if (!watchers_.reserve(watcher_count_ + 1, watcher_count_)) return false;
  watchers_[watcher_count_++] = watcher;
  return true;
}

void Entries::unwatch(Watcher* watcher) noexcept {
  Watcher** const first = watchers_.data();
  watcher_count_ = std::remove(first, first + watcher_count_, watcher) - first;
}

size_t Entries::least_bytes(size_t more_rows, size_t more_counters) const noexcept {
  const size_t rows = live_rows() + more_rows;
  const size_t counters = (evicts_ ? counter_ages_.alive() : counters_.size()) + more_counters;
  return rows * rows_.item_bytes() + counters * counters_.item_bytes() +
         Index::least_bytes(rows + counters);
}

void Entries::account() noexcept {
  const size_t needed = least_bytes(0, 0), index_slack = index_.slack_bytes();
  budget_->needed += needed - std::exchange(needed_, needed);
  budget_->index_slack += index_slack - std::exchange(index_slack_, index_slack);
}

bool Entries::has_room_for(size_t rows, size_t counters) const noexcept {
  const size_t bytes = rows_.bytes_needed(rows) + counters_.bytes_needed(counters);
  return budget_->used + bytes <= budget_->limit;
}

// A recovery can leave a server over its limit, with free entries. Filling all of those could make
// more than the next recovery accepts.
bool Entries::stays_recoverable(std::span<const Arrival> arrivals) const noexcept {
  if (budget_->used <= budget_->stored_limit || budget_->overdraft) return true;
  size_t rows = 0, counters = 0;
  for (const Arrival& arrival : arrivals) {
    (arrival.count ? counters : rows) += !reuses(arrival) || expired(arrival.before);
  }
  return budget_->needed - needed_ + least_bytes(rows, counters) <= budget_->stored_limit;
}

size_t Entries::bytes_needed(std::span<const Arrival> arrivals) const noexcept {
  size_t rows = 0, counters = 0, keys = rows_.size() + counters_.size();
  for (const Arrival& arrival : arrivals) {
    (arrival.count ? counters : rows) += !reuses(arrival);
    keys += arrival.before == kAbsent;
  }
  return rows_.bytes_needed(rows) + counters_.bytes_needed(counters) + index_.bytes_needed(keys);
}

size_t Entries::bytes_for(size_t rows) const noexcept {
  const size_t more = rows - std::min(rows, live_rows());
  return more ? rows_.bytes_needed(more) + index_.bytes_needed(rows_.size() + more) : 0;
}

bool Entries::reserve(std::span<Arrival> arrivals, ThreadPool* threads) noexcept {
  if (evicts_ && !(row_ages_.reserve() && counter_ages_.reserve())) return false;
  // What is taken and given back stays with this table, so do not start on what cannot fit.
  if (!budget_->allows(bytes_needed(arrivals)) || !stays_recoverable(arrivals)) return false;
  for (size_t n = 0; n < arrivals.size(); ++n) {
    if (allocate(arrivals[n])) continue;
    cancel(arrivals.first(n));
    return false;
  }
  if (insert(arrivals, threads)) return true;
  cancel(arrivals);
  return false;
}

// The threads share out the index's segments. A split takes memory, so it is left to this one.
bool Entries::insert(std::span<Arrival> arrivals, ThreadPool* threads) noexcept {
  constexpr size_t kPartKeysMin = 2048, kPartsMax = 8;
  const size_t parts = std::bit_floor(
      std::min({arrivals.size() / kPartKeysMin, segments(), threads->size(), kPartsMax}));
  const bool is_shared = parts > 1 && threads->can_share();
  if (is_shared) {
    std::atomic<size_t> inserted = 0;
    threads->for_pieces(parts, 1, [&](size_t part, size_t end) {
      for (; part < end; ++part) inserted += insert_part(arrivals, part, parts);
    });
    index_.note_inserts(inserted);
  }
  const auto is_left = [&](size_t n) {
    return is_shared ? arrivals[n].awaits_split : arrivals[n].before == kAbsent;
  };
  for (size_t n = 0; n < arrivals.size(); ++n) {
    if (n + kInsertsAhead < arrivals.size() && is_left(n + kInsertsAhead))
      index_.prefetch_for_put(arrivals[n + kInsertsAhead].key);
    if (is_left(n) && !index_.insert(arrivals[n].key, arrivals[n].after)) return false;
  }
  return true;
}

size_t Entries::insert_part(std::span<Arrival> arrivals, size_t part, size_t parts) noexcept {
  constexpr size_t kBatch = 2048;
  size_t inserted = 0;
  for (size_t begin = 0; begin < arrivals.size(); begin += kBatch) {
    Arrival* own[kBatch];
    size_t count = 0;
    for (Arrival& each : arrivals.subspan(begin, std::min(kBatch, arrivals.size() - begin))) {
      own[count] = &each;
      count += (each.before == kAbsent) & (index_.part_of(each.key, parts) == part);
    }
    for (size_t i = 0; i < count; ++i) {
      if (i + kInsertsAhead < count) index_.prefetch_for_put(own[i + kInsertsAhead]->key);
      if (index_.try_insert(own[i]->key, own[i]->after)) {
        ++inserted;
      } else {
        own[i]->awaits_split = true;
      }
    }
  }
  return inserted;
}

void Entries::cancel(std::span<const Arrival> arrivals) noexcept {
  for (size_t n = arrivals.size(); n--;) {
    Id had;  // After a failure in reserve(), the index may lack the key.
    if (arrivals[n].before == kAbsent) (void)index_.put(arrivals[n].key, kAbsent, &had);
    if (!reuses(arrivals[n])) free(arrivals[n].after);
  }
}

bool Entries::allocate(Arrival& arrival) noexcept {
  arrival.awaits_split = false;  // An earlier reserve() may have failed.
  if (reuses(arrival)) {
    arrival.after = arrival.before;
    return true;
  }
  const uint32_t item = (arrival.count ? counters_ : rows_).take();
  if (item == Slabs::kNone) return false;
  arrival.after = arrival.count ? item | kCounterBit : item;
  return true;
}

void Entries::settle(std::span<const Arrival> arrivals, bool in_step) noexcept {
  const auto fetch = [&](size_t n) {
    const Arrival& arrival = arrivals[n];
    if (evicts_ || arrival.count) prefetch_to_write(stamp(arrival.after));
    if (arrival.before == kAbsent || reuses(arrival)) return;
    prefetch(arrival.before);
    index_.prefetch(arrival.key);
  };
  with_prefetch(arrivals.size(), 32, fetch,
                [&](size_t n) { place(arrivals[n], row_ages_.now() + in_step); });
}

void Entries::place(const Arrival& arrival, uint32_t new_stamp) noexcept {
  if (reuses(arrival)) {
    will_change({&arrival.key, 1}, &arrival.before);
  } else {
    if (arrival.before != kAbsent) will_free(arrival.key, arrival.before);
    has_placed(arrival.key, arrival.after);
  }
  if (arrival.before != kAbsent) {
    if (evicts_) ages(arrival.before).remove(*stamp(arrival.before));
    if (!reuses(arrival)) free(index_.replace(arrival.key, arrival.after));
  }
  if (arrival.count) counter(arrival.after)->count = arrival.count;
  if (evicts_) ages(arrival.after).add(*stamp(arrival.after) = new_stamp);
}

void Entries::touch(const Id* ids, float* const* rows, size_t count, bool in_step) noexcept {
  const auto fetch = [&](size_t i) {
    if (rows[i]) prefetch_to_write(rows[i] + row_floats_);
  };
  with_prefetch(evicts_ ? count : 0, 32, fetch, [&](size_t i) {
    if (rows[i]) touch(ids[i], in_step);
  });
}

void Entries::touch(Id id, bool in_step) noexcept {
  ages(id).remove(*stamp(id));
  ages(id).add(*stamp(id) = row_ages_.now() + in_step);
}

bool Entries::retreat() noexcept {
  if (!evicts_) return true;
  if (!row_ages_.reserve() || !counter_ages_.reserve()) return false;
  // Whoever has copies of the entries that come back has let those expire.
  if (watcher_count_ && revivable()) {
    visit_all([&](uint64_t key, Id id) {
      if (is_revivable(id)) will_change({&key, 1}, &id);
    });
  }
  tell([](Watcher* watcher) { watcher->has_retreated(); });
  row_ages_.retreat();
  counter_ages_.retreat();
  return true;
}

Entries::Id Entries::put(uint64_t key, uint32_t count, uint32_t stamp) noexcept {
  Arrival arrival{key, 0, count, false, kAbsent, kAbsent};
  index_.find(&key, 1, &arrival.before);
  if (!allocate(arrival)) return kAbsent;
  if (arrival.before == kAbsent && !index_.insert(key, arrival.after)) {
    free(arrival.after);
    return kAbsent;
  }
  place(arrival, stamp);
  return arrival.after;
}

// Only an assign can have left such a row, so the search is rare.
void Entries::finish_retreat() noexcept {
  if (!evicts_ || !row_ages_.ahead()) return;
  visit_all([&](uint64_t key, Id id) {
    if (!row_ages_.is_ahead(*stamp(id))) return;
    will_change({&key, 1}, &id);
    touch(id, false);
  });
}

void Entries::free(Id id) noexcept { (is_row(id) ? rows_ : counters_).give(id & ~kCounterBit); }

void Entries::erase(uint64_t key) noexcept {
  Id id;
  index_.find(&key, 1, &id);
  if (id == kAbsent) return;
  if (evicts_) ages(id).remove(*stamp(id));
  remove(key, id);
}

void Entries::remove(uint64_t key, Id id) noexcept {
  will_free(key, id);
  free(index_.erase(key));
}

bool Entries::allot(const Saved& saved, Id* ids) noexcept {
  if (evicts_ && !(row_ages_.reserve() && counter_ages_.reserve())) return false;
  for (size_t i = 0; i < saved.size; ++i) {
    ids[i] = saved.stays(i) ? saved.found[i] : kAbsent;
    if (saved.stays(i) || (evicts_ && row_ages_.expired_since(saved.touched[i]))) continue;
    const uint32_t item = (saved.counts ? counters_ : rows_).take();
    if (item == Slabs::kNone) return false;
    ids[i] = saved.counts ? item | kCounterBit : item;
  }
  return true;
}

bool Entries::link(const Saved& saved, const Id* ids, Id* replaced) noexcept {
  constexpr size_t kAhead = 16;
  for (size_t i = 0; i < saved.size; ++i) {
    if (i + kAhead < saved.size && !saved.stays(i + kAhead))
      index_.prefetch_for_put(saved.keys[i + kAhead]);
    replaced[i] = kAbsent;
    if (!saved.stays(i) && !index_.put(saved.keys[i], ids[i], &replaced[i])) return false;
  }
  return true;
}

void Entries::enlist(const Saved& saved, const Id* ids, const Id* replaced) noexcept {
  for (size_t i = 0; i < saved.size; ++i) {
    if (ids[i] != kAbsent) {
      has_placed(saved.keys[i], ids[i]);
      if (saved.counts) counter(ids[i])->count = saved.counts[i];
      if (evicts_) ages(ids[i]).add(*stamp(ids[i]) = saved.touched[i]);
    }
    if (replaced[i] != kAbsent) {
      will_free(saved.keys[i], replaced[i]);
      if (evicts_) ages(replaced[i]).remove(*stamp(replaced[i]));
      free(replaced[i]);
    }
  }
}

void Entries::advance(size_t arrivals, bool undoable) noexcept {
  if (!evicts_) return;
  row_ages_.advance(undoable);
  counter_ages_.advance(undoable);
  // A bucket holds about three entries, so one for each arrival keeps garbage near a fifth of the
  // table. The rest clears an idle table long before its 32-bit stamps could wrap.
  sweep(arrivals + 32);
}

bool Entries::catch_up(int64_t later, size_t arrivals) noexcept {
  // The original has undone a step. What has expired here is not counted, so it must not come back.
  while (evicts_ && clock() > later) {
    reclaim_all();
    if (!retreat()) return false;
  }
  while (evicts_ && clock() < later) {
    if (!row_ages_.reserve() || !counter_ages_.reserve()) return false;
    advance(std::exchange(arrivals, 0), false);
  }
  return true;
}

bool Entries::reclaim_all() noexcept {
  const bool any = has_garbage();
  sweep(SIZE_MAX);
  return any;
}

void Entries::sweep(size_t buckets) noexcept {
  constexpr size_t kBucketsAtOnce = 32;
  const size_t total = index_.segment_count() * Index::kSegmentBuckets;
  for (buckets = std::min(buckets, total); buckets && has_garbage();) {
    next_to_sweep_ %= total;
    const size_t first = next_to_sweep_ % Index::kSegmentBuckets;
    const size_t span = std::min({buckets, kBucketsAtOnce, Index::kSegmentBuckets - first});
    uint64_t keys[kBucketsAtOnce * Index::kBucketEntries];
    Id ids[kBucketsAtOnce * Index::kBucketEntries];
    const size_t count =
        index_.list(next_to_sweep_ / Index::kSegmentBuckets, first, span, keys, ids);
    for (size_t i = 0; i < count; ++i) prefetch(ids[i]);
    for (size_t i = 0; i < count; ++i) {
      if (expired(ids[i]) && !is_revivable(ids[i])) remove(keys[i], ids[i]);
    }
    next_to_sweep_ += span;
    buckets -= span;
  }
}

}  // namespace stepwire
