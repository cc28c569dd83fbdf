#include "table/table.hpp"

#include "base/float_mode.hpp"
#include "base/prefetch.hpp"

namespace stepwire {
namespace {

constexpr size_t kBatchKeys = 2048;

// How many rows make a piece of work worth handing to another thread: some tens of microseconds.
size_t piece_rows(size_t floats) noexcept {
  return std::clamp<size_t>(16384 / floats, 1, kBatchKeys);
}

}  // namespace

Table::Table(const TableSettings& settings, int64_t clock, Crew* crew, Budget* budget) noexcept
    : settings_(settings),
      crew_(crew),
      row_floats_(floats_per_row(settings.optimizer.kind, settings.dim)),
      entries_(row_floats_, settings.evict_after, clock, budget) {}

void Table::locate(const uint64_t* keys, size_t count, bool for_step, Entries::Id* ids) noexcept {
  crew_->share(count, kBatchKeys, [&](size_t begin, size_t end) {
    entries_.find(keys + begin, end - begin, ids + begin);
  });
  if (for_step) lookups_.remember(keys, ids, count);
}

void Table::gather(const uint64_t* keys, const Entries::Id* ids, size_t count, bool initial,
                   char* out) const noexcept {
  const StandardFloats standard;
  const size_t row_bytes = settings_.dim * sizeof(float);
  crew_->share(count, piece_rows(settings_.dim), [&](size_t begin, size_t end) {
    for (; begin < end; begin += kBatchKeys) {
      gather_batch(keys + begin, ids + begin, std::min(kBatchKeys, end - begin), initial,
                   out + begin * row_bytes);
    }
  });
}

void Table::gather_batch(const uint64_t* keys, const Entries::Id* ids, size_t count, bool initial,
                         char* out) const noexcept {
  const size_t row_bytes = settings_.dim * sizeof(float);
  const float* rows[kBatchKeys];
  entries_.visit_rows(ids, count, [&](size_t i, const float* row) {
    if ((rows[i] = row)) return;
    if (initial) {
      kernels().initialize(&settings_.initializer, keys[i], settings_.dim, out + i * row_bytes);
    } else {
      std::memset(out + i * row_bytes, 0, row_bytes);
    }
  });
  kernels().gather(rows, count, settings_.dim, out);
}

bool Table::apply(const Merge& merge, const Step& step) noexcept {
  const StandardFloats standard;
  if (!find_or_create(merge, &step)) return false;
  // The keys are unique, so each row is some one thread's, and the bits do not depend on whose.
  crew_->share(arrived_, piece_rows(row_floats_), [&](size_t begin, size_t end) {
    for (const Entries::Arrival& arrival : std::span(&arrivals_[begin], end - begin)) {
      float* row = targets_[arrival.position];
      if (!row) continue;
      kernels().initialize(&settings_.initializer, arrival.key, settings_.dim,
                           reinterpret_cast<char*>(row));
      reset_slots(row);
    }
  });
  crew_->share(merge.size(), piece_rows(row_floats_), [&](size_t begin, size_t end) {
    kernels().update(&settings_.optimizer, &step, &targets_[begin], merge.sums() + begin,
                     end - begin, settings_.dim);
  });
  entries_.advance(arrived_);
  return true;
}

bool Table::assign(const uint64_t* keys, const float* weights, size_t count,
                   bool replace) noexcept {
  Merge unique;
  bytes_wanted_ = 0;
  if (!unique.keep_last(keys, weights, count, settings_.dim)) return false;
  if (!find_or_create(unique, nullptr)) return false;
  for (size_t n = 0; n < (replace ? unique.size() : arrived_); ++n) {
    const size_t i = replace ? n : arrivals_[n].position;
    std::copy_n(unique.sums()[i], settings_.dim, targets_[i]);
    reset_slots(targets_[i]);
  }
  return true;
}

void Table::erase(const uint64_t* keys, size_t count) noexcept {
  version_ += count != 0;
  lookups_.forget();
  for (size_t i = 0; i < count; ++i) entries_.erase(keys[i]);
}

bool Table::restore(const Part& part) noexcept {
  erase(part.deleted, part.deletions);
  ++version_;
  bytes_wanted_ = 0;
  const Entries::Saved rows{part.rows, part.keys, nullptr, part.touched};
  const Entries::Saved counters{part.counters, part.counter_keys, part.counts,
                                part.counter_touched};
  Array<Entries::Id> ids, replaced;
  const size_t most = std::max(rows.size, counters.size);
  if (!ids.reserve(most) || !replaced.reserve(most)) return false;

  // Rows wait for fresh pages and the index for cache misses, so a helper can take one of the two.
  // The crew starts from the last piece, which is the index.
  constexpr size_t kRowPieces = 3;
  if (!entries_.allot(rows, ids.data())) return false;
  bool linked = false;
  crew_->share(kRowPieces + 1, 1, [&](size_t piece, size_t end) {
    for (; piece < end; ++piece) {
      if (piece == kRowPieces) {
        linked = entries_.link(rows, ids.data(), replaced.data());
      } else {
        fill_rows(part, ids.data(), rows.size * piece / kRowPieces,
                  rows.size * (piece + 1) / kRowPieces);
      }
    }
  });
  if (!linked) return false;
  entries_.enlist(rows, ids.data(), replaced.data());

  if (!counters.size) return true;
  if (!entries_.allot(counters, ids.data())) return false;
  if (!entries_.link(counters, ids.data(), replaced.data())) return false;
  entries_.enlist(counters, ids.data(), replaced.data());
  return true;
}

void Table::fill_rows(const Part& part, const Entries::Id* ids, size_t begin,
                      size_t end) const noexcept {
  for (size_t i = begin; i < end; ++i) {
    if (ids[i] == Entries::kAbsent) continue;
    float* row = entries_.row(ids[i]);
    std::copy_n(part.values + i * dim(), dim(), row);
    std::copy_n(part.slots + i * slot_floats(), slot_floats(), row + dim());
  }
}

bool Table::find_or_create(const Merge& merge, const Step* step) noexcept {
  const size_t count = merge.size();
  const Entries::Id* recalled = lookups_.recall(merge.chunks());
  lookups_.forget();
  version_ += count || entries_.evicts();  // Even a refused change can move entries between parts.
  bytes_wanted_ = 0;
  if (!found_.reserve(count) || !arrivals_.reserve(count) || !targets_.reserve(count)) return false;
  std::span<Entries::Arrival> arrivals;
  for (;; recalled = nullptr) {
    find_targets(merge, recalled);
    arrivals = {arrivals_.data(), plan_arrivals(merge.keys(), count, step)};
    if (entries_.reserve(arrivals)) break;
    if (entries_.reclaim_all()) continue;
    bytes_wanted_ = entries_.bytes_needed(arrivals);
    return false;
  }
  for (size_t i = 0; entries_.evicts() && i < count; ++i) {
    if (targets_[i]) entries_.touch(found_[i], step);
  }
  entries_.settle(arrivals, step);
  for (const Entries::Arrival& arrival : arrivals) {
    if (!arrival.count) targets_[arrival.position] = entries_.row(arrival.after);
  }
  arrived_ = arrivals.size();
  return true;
}

void Table::find_targets(const Merge& merge, const Entries::Id* recalled) noexcept {
  crew_->share(merge.size(), kBatchKeys, [&](size_t begin, size_t end) {
    Entries::Id* const found = found_.data();
    float** const targets = &targets_[begin];
    if (recalled) {
      const uint32_t* const origins = merge.origins();
      for (size_t i = begin; i < end; ++i) found[i] = recalled[origins[i]];
      find_rest(merge.keys() + begin, end - begin, found + begin);
    } else {
      entries_.find(merge.keys() + begin, end - begin, found + begin);
    }
    entries_.visit_rows(found + begin, end - begin,
                        [=](size_t i, float* row) { targets[i] = row; });
  });
}

// Looks up the keys whose id is kAbsent so far.
void Table::find_rest(const uint64_t* keys, size_t count, Entries::Id* ids) const noexcept {
  for (size_t next = 0; next < count;) {
    uint64_t wanted[kBatchKeys];
    uint32_t positions[kBatchKeys];
    size_t size = 0;
    for (; next < count && size < kBatchKeys; ++next) {
      if (ids[next] != Entries::kAbsent) continue;
      wanted[size] = keys[next];
      positions[size++] = next;
    }
    if (!size) return;
    Entries::Id found[kBatchKeys];
    entries_.find(wanted, size, found);
    for (size_t i = 0; i < size; ++i) ids[positions[i]] = found[i];
  }
}

size_t Table::plan_arrivals(const uint64_t* keys, size_t count, const Step* step) noexcept {
  const Admission& admission = settings_.admission;
  size_t arrivals = 0;
  for (size_t i = 0; i < count; ++i) {
    if (targets_[i] || (step && !admission.draws(keys[i], step->clock))) continue;
    const uint32_t seen = entries_.count(found_[i]) + 1;
    const bool admitted = !step || seen >= admission.min_count;
    arrivals_[arrivals++] = {keys[i], static_cast<uint32_t>(i), admitted ? 0 : seen, found_[i],
                             Entries::kAbsent};
  }
  return arrivals;
}

void Table::reset_slots(float* row) const noexcept {
  std::fill_n(row + settings_.dim, row_floats_ - settings_.dim, 0.0f);
  // Only Adagrad and GroupAdagrad have one that is not 0, and their accumulators come first.
  if (settings_.optimizer.initial_accumulator != 0) {
    std::fill_n(row + settings_.dim, settings_.dim, settings_.optimizer.initial_accumulator);
  }
}

size_t Table::list_keys(size_t part, uint64_t* keys) const noexcept {
  Entries::Id ids[Entries::kPartEntriesMax];
  size_t kept = 0;
  entries_.visit_rows(ids, entries_.list(part, keys, ids), [&](size_t i, const float* row) {
    if (row) keys[kept++] = keys[i];
  });
  return kept;
}

Digest Table::digest() const noexcept {
  Digest digest;
  for (size_t part = 0; part < entries_.parts(); ++part) {
    uint64_t keys[Entries::kPartEntriesMax];
    Entries::Id ids[Entries::kPartEntriesMax];
    const float* rows[Entries::kPartEntriesMax];
    const size_t count = entries_.list(part, keys, ids);
    entries_.visit_rows(ids, count, [&](size_t i, const float* row) { rows[i] = row; });
    const auto fetch = [&](size_t i) { prefetch_row(rows[i], row_floats_); };
    with_prefetch(count, row_floats_, fetch, [&](size_t i) {
      if (rows[i]) {
        digest.add(keys[i], rows[i], row_floats_);
      } else if (const uint32_t seen = entries_.count(ids[i])) {
        // NaN's bits, which keeps a counter apart from any row that a step or assign can give.
        const uint32_t words[] = {UINT32_MAX, seen};
        digest.add(keys[i], words, 2);
      }
    });
  }
  return digest;
}

}  // namespace stepwire
