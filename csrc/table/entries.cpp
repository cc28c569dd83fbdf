#include "table/entries.hpp"

namespace stepwire {

Entries::Entries(size_t row_floats, uint32_t evict_after, int64_t clock, Budget* budget) noexcept
    : row_floats_(row_floats),
      evicts_(evict_after != 0),
      budget_(budget),
      index_(budget),
      rows_((row_floats + evicts_) * sizeof(float), budget),
      counters_(sizeof(Counter), budget),
      row_census_(evict_after, clock),
      counter_census_(evict_after, clock) {}

size_t Entries::bytes_needed(std::span<const Arrival> arrivals) const noexcept {
  size_t rows = 0, counters = 0, keys = rows_.size() + counters_.size();
  for (const Arrival& arrival : arrivals) {
    (arrival.count ? counters : rows) += !reuses(arrival);
    keys += arrival.before == kAbsent;
  }
  return rows_.bytes_needed(rows) + counters_.bytes_needed(counters) + index_.bytes_needed(keys);
}

bool Entries::reserve(std::span<Arrival> arrivals) noexcept {
  constexpr size_t kAhead = 16;
  if (evicts_ && !(row_census_.reserve() && counter_census_.reserve())) return false;
  // What is taken and given back stays with this table, so do not start on what cannot fit.
  if (!budget_->allows(bytes_needed(arrivals))) return false;
  for (size_t n = 0; n < arrivals.size(); ++n) {
    if (n + kAhead < arrivals.size()) index_.prefetch(arrivals[n + kAhead].key);
    if (allocate(arrivals[n])) continue;
    while (n--) {
      if (arrivals[n].before == kAbsent) index_.erase(arrivals[n].key);
      if (!reuses(arrivals[n])) free(arrivals[n].after);
    }
    return false;
  }
  return true;
}

bool Entries::allocate(Arrival& arrival) noexcept {
  if (reuses(arrival)) {
    arrival.after = arrival.before;
    return true;
  }
  const uint32_t item = (arrival.count ? counters_ : rows_).take();
  if (item == Slabs::kNone) return false;
  arrival.after = arrival.count ? item | kCounterBit : item;
  if (arrival.before != kAbsent || index_.insert(arrival.key, arrival.after)) return true;
  free(arrival.after);
  return false;
}

void Entries::settle(std::span<const Arrival> arrivals, bool in_step) noexcept {
  for (const Arrival& arrival : arrivals) {
    if (arrival.before != kAbsent) {
      if (evicts_) census(arrival.before).remove(*stamp(arrival.before));
      if (!reuses(arrival)) free(index_.replace(arrival.key, arrival.after));
    }
    if (arrival.count) counter(arrival.after)->count = arrival.count;
    if (evicts_) enrol(arrival.after, in_step);
  }
}

void Entries::touch(Id id, bool in_step) noexcept {
  census(id).remove(*stamp(id));
  enrol(id, in_step);
}

void Entries::enrol(Id id, bool in_step) noexcept {
  census(id).add(*stamp(id) = row_census_.now() + in_step);
}

void Entries::free(Id id) noexcept { (is_row(id) ? rows_ : counters_).give(id & ~kCounterBit); }

void Entries::erase(uint64_t key) noexcept {
  Id id;
  index_.find(&key, 1, &id);
  if (id == kAbsent) return;
  if (evicts_) census(id).remove(*stamp(id));
  free(index_.erase(key));
}

bool Entries::allot(const Saved& saved, Id* ids) noexcept {
  if (evicts_ && !(row_census_.reserve() && counter_census_.reserve())) return false;
  for (size_t i = 0; i < saved.size; ++i) {
    ids[i] = kAbsent;
    if (evicts_ && row_census_.expired_since(saved.touched[i])) continue;
    const uint32_t item = (saved.counts ? counters_ : rows_).take();
    if (item == Slabs::kNone) return false;
    ids[i] = saved.counts ? item | kCounterBit : item;
  }
  return true;
}

bool Entries::link(const Saved& saved, const Id* ids, Id* replaced) noexcept {
  constexpr size_t kAhead = 16;
  for (size_t i = 0; i < saved.size; ++i) {
    if (i + kAhead < saved.size) index_.prefetch_for_put(saved.keys[i + kAhead]);
    if (!index_.put(saved.keys[i], ids[i], &replaced[i])) return false;
  }
  return true;
}

void Entries::enlist(const Saved& saved, const Id* ids, const Id* replaced) noexcept {
  for (size_t i = 0; i < saved.size; ++i) {
    if (ids[i] != kAbsent) {
      if (saved.counts) counter(ids[i])->count = saved.counts[i];
      if (evicts_) census(ids[i]).add(*stamp(ids[i]) = saved.touched[i]);
    }
    if (replaced[i] != kAbsent) {
      if (evicts_) census(replaced[i]).remove(*stamp(replaced[i]));
      free(replaced[i]);
    }
  }
}

void Entries::advance(size_t arrivals) noexcept {
  if (!evicts_) return;
  row_census_.advance();
  counter_census_.advance();
  // A bucket holds about three entries, so one for each arrival keeps garbage near a fifth of the
  // table. The rest clears an idle table long before its 32-bit stamps could wrap.
  sweep(arrivals + 32);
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
      if (expired(ids[i])) free(index_.erase(keys[i]));
    }
    next_to_sweep_ += span;
    buckets -= span;
  }
}

}  // namespace stepwire
