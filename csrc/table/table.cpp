#include "table/table.hpp"

#include "base/float_mode.hpp"
#include "base/prefetch.hpp"
#include "kernels/group_lasso.hpp"
#include "kernels/overflow.hpp"

namespace stepwire {
namespace {

constexpr size_t kBatchKeys = 2048;

// How many rows make a piece of work worth handing to another thread: some tens of microseconds.
size_t piece_rows(size_t floats) noexcept {
  return std::clamp<size_t>(16384 / floats, 1, kBatchKeys);
}

Magnitude peak_of_new_rows(const TableSettings& settings) noexcept {
  const Initializer& how = settings.initializer;
  const float bounds[] = {how.low, how.high, 6 * how.scale, settings.optimizer.initial_accumulator};
  return kernels().peak(bounds, std::size(bounds));
}

}  // namespace

Table::Table(const TableSettings& settings, int64_t clock, Storage* storage) noexcept
    : settings_(settings),
      storage_(storage),
      row_floats_(floats_per_row(settings.optimizer.kind, settings.dim)),
      entries_(row_floats_, settings.evict_after, clock, &storage->budget),
      undo_(&entries_, settings.dim, row_floats_, &storage->budget),
      peak_(peak_of_new_rows(settings)) {}

void Table::locate(const uint64_t* keys, size_t count, Entries::Id* ids) const noexcept {
  storage_->threads.parallel_for(count, kBatchKeys, [&](size_t begin, size_t end) {
    entries_.find(keys + begin, end - begin, ids + begin);
  });
}

void Table::gather(const uint64_t* keys, const Entries::Id* ids, size_t count, bool initial,
                   char* out) const noexcept {
  const StandardFloats standard;
  const size_t row_bytes = settings_.dim * sizeof(float);
  storage_->threads.parallel_for(count, piece_rows(settings_.dim), [&](size_t begin, size_t end) {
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

bool Table::reserve_assign(const Merged& rows) noexcept {
  place_change(0, 0);
  if (!storage_->reserve(rows.size(), 0)) return false;
  look_up(rows, nullptr);
  size_t bytes = 0;
  return has_room(rows, nullptr, &bytes) && take_memory(rows, nullptr);
}

bool Table::can_read_shared(const Merged& merge, const Step& step) const noexcept {
  const StandardFloats standard;
  return dim() <= Sums::kBoundedDimMax &&
         cannot_overflow(settings_.optimizer, step, peak_, merge.peak());
}

StepResult Table::check_step(const Merged& merge, const Step& step) noexcept {
  const StandardFloats standard;
  undo_.confirm();  // Every shard has the last step, or no rank would have sent this one.
  if (!cannot_overflow(settings_.optimizer, step, peak_, merge.peak())) {
    const StepResult result = rehearse(merge, step);
    if (result != StepResult::kReserved && !step.unchecked) return result;
    if (result != StepResult::kReserved) raise_peak(kInfinite);
  }
  if (!step.undoable) {
    if (undo_.bytes()) undo_.release();
  } else if (!undo_.reserve(merge.size())) {
    bytes_wanted_ = undo_.bytes_needed(merge.size());
    return StepResult::kNoMemory;
  }
  return StepResult::kReserved;
}

void Table::cancel_step(bool has_taken_memory) noexcept {
  if (has_taken_memory) entries_.cancel(arrivals());
  entries_.account();
  bytes_wanted_ += bytes_wanted_ ? undo_.bytes() : 0;
  undo_.release();
}

void Table::write_step(const Merged& merge, const Step& step) noexcept {
  const StandardFloats standard;
  float** const rows = targets();
  float* const before = step.undoable
                            ? undo_.begin({merge.keys(), merge.size()}, found(), rows, arrivals())
                            : nullptr;
  create_rows(merge, true);
  raise_peak(stored_after(settings_.optimizer, step, peak_, merge.peak()));
  // The keys are unique, so each row is some one thread's, and the bits do not depend on whose.
  const size_t size = merge.size(), piece = piece_rows(row_floats_);
  const auto write = [&](size_t begin, size_t end) {
    const auto arrived = arrivals();
    for (auto each = std::ranges::lower_bound(arrived, begin, {}, &Entries::Arrival::position);
         each != arrived.end() && each->position < end; ++each) {
      if (float* row = rows[each->position]) initialize(each->key, row);
    }
    raise_peak(kernels().update(&settings_.optimizer, &step, rows + begin, merge.sums_from(begin),
                                end - begin, settings_.dim,
                                before ? before + begin * row_floats_ : nullptr));
  };
  // The sweep changes only the index and expired entries, so it is one more piece. The pool starts
  // from the last.
  const size_t pieces = (size + piece - 1) / piece;
  storage_->threads.parallel_for(pieces + 1, 1, [&](size_t n, size_t end) {
    for (; n < end; ++n) {
      if (n == pieces) return entries_.advance(arrived_, step.undoable);
      write(n * piece, std::min(n * piece + piece, size));
    }
  });
}

void Table::end_step() noexcept {
  if (arrived_ || entries_.evicts()) entries_.account();
}

bool Table::undo_step() noexcept {
  ++version_;
  storage_->lookups.forget(&pulls_);
  const bool is_undone = undo_.apply();
  entries_.account();
  return is_undone;
}

bool Table::restore_undo(const Part& part) noexcept {
  raise_peak(part, 0, part.rows);
  return undo_.add(part);
}

StepResult Table::rehearse(const Merged& merge, const Step& step) noexcept {
  const size_t at_once = piece_rows(row_floats_);
  Array<float> copies;
  bytes_wanted_ = 0;
  if (!copies.reserve(at_once * row_floats_)) return StepResult::kNoMemory;
  for (size_t begin = 0; begin < merge.size(); begin += at_once) {
    const size_t count = std::min(at_once, merge.size() - begin);
    const uint64_t* const keys = merge.keys() + begin;
    Entries::Id ids[kBatchKeys];
    float* rows[kBatchKeys];
    entries_.find(keys, count, ids);
    entries_.visit_rows(ids, count, [&](size_t i, const float* row) {
      rows[i] = &copies[i * row_floats_];
      if (row) {
        std::copy_n(row, row_floats_, rows[i]);
      } else if (settings_.admission.draws(keys[i], step.clock) &&
                 entries_.count(ids[i]) + 1 >= settings_.admission.min_count) {
        initialize(keys[i], rows[i]);
      } else {
        rows[i] = nullptr;
      }
    });
    kernels().update(&settings_.optimizer, &step, rows, merge.sums_from(begin), count,
                     settings_.dim, nullptr);
    for (size_t i = 0; i < count; ++i) {
      if (!rows[i] || kernels().peak(rows[i], row_floats_) < kInfinite) continue;
      overflowed_key_ = keys[i];
      return StepResult::kNotFinite;
    }
  }
  return StepResult::kReserved;
}

void Table::raise_peak(Magnitude stored) noexcept {
  Magnitude known = peak_.load(std::memory_order_relaxed);
  while (stored > known && !peak_.compare_exchange_weak(known, stored, std::memory_order_relaxed)) {
  }
}

void Table::write_assign(const Merged& rows, bool replace, bool keeps_slots) noexcept {
  create_rows(rows, false);
  for (size_t n = 0; keeps_slots && n < arrived_; ++n)
    reset_slots(targets()[arrivals()[n].position]);
  for (size_t n = 0; n < (replace ? rows.size() : arrived_); ++n) {
    const size_t i = replace ? n : arrivals()[n].position;
    if (replace && i + 16 < rows.size())
      prefetch_row<prefetch_to_write>(targets()[i + 16], row_floats_);
    undo_.take_out(rows.keys()[i]);
    float* const row = targets()[i];
    std::copy_n(rows.sums()[i], rows.dim(), row);
    raise_peak(kernels().peak(row, rows.dim()));
    if (rows.dim() == dim()) {
      if (!keeps_slots) reset_slots(row);
      if (keeps_slots) kernel::forget_weights(settings_.optimizer.kind, &row, 1, dim());
    } else if (!slots_are_in_range(settings_.optimizer, row + dim(), dim())) {
      raise_peak(kInfinite);
    }
  }
  entries_.account();
}

void Table::erase(const uint64_t* keys, size_t count) noexcept {
  version_ += count != 0;
  storage_->lookups.forget(&pulls_);
  // One key at a time waits for each cache miss, so a batch is first looked up as a whole.
  constexpr size_t kCachedKeys = 256;
  for (size_t begin = 0; begin < count; begin += kCachedKeys) {
    const size_t size = std::min(kCachedKeys, count - begin);
    Entries::Id ids[kCachedKeys];
    entries_.find(keys + begin, size, ids);
    for (size_t i = 0; i < size; ++i) entries_.prefetch(ids[i]);
    for (size_t i = 0; i < size; ++i) {
      undo_.take_out(keys[begin + i]);
      if (ids[i] != Entries::kAbsent) entries_.erase(keys[begin + i]);
    }
  }
  entries_.account();
}

bool Table::restore(const Part& part, bool mostly_known) noexcept {
  erase(part.deleted, part.deletions);
  ++version_;
  bytes_wanted_ = 0;
  if (!entries_.has_room_for(part.rows, part.counters)) {
    // A delta's entries mostly replace others, and can take their memory if those go first.
    erase(part.keys, part.rows);
    erase(part.counter_keys, part.counters);
  }
  const bool inserted = insert(part, mostly_known && !entries_.evicts());
  entries_.account();
  return inserted && storage_->budget.holds_stored();
}

bool Table::catch_up(int64_t clock, size_t arrivals) noexcept {
  ++version_;
  storage_->lookups.forget(&pulls_);
  const bool has_caught_up = entries_.catch_up(clock, arrivals);
  entries_.account();
  return has_caught_up;
}

bool Table::insert(const Part& part, bool mostly_known) noexcept {
  const Overdraft overdraft(&storage_->budget);
  Array<Entries::Id> ids, replaced;
  const size_t most = std::max(part.rows, part.counters);
  if (!ids.reserve(most) || !replaced.reserve(2 * most)) return false;
  Entries::Id* const found = mostly_known ? replaced.data() + most : nullptr;
  if (found) {
    entries_.find(part.keys, part.rows, found);
    entries_.will_change({part.keys, part.rows}, found);
  }
  const Entries::Saved rows{part.rows, part.keys, nullptr, part.touched, found};
  const Entries::Saved counters{part.counters, part.counter_keys, part.counts, part.counter_touched,
                                nullptr};

  // Rows wait for fresh pages and the index for cache misses, so a helper can take one of the two.
  // The pool starts from the last piece, which is the index.
  constexpr size_t kRowPieces = 3;
  if (!entries_.allot(rows, ids.data())) return false;
  bool linked = false;
  storage_->threads.parallel_for(kRowPieces + 1, 1, [&](size_t piece, size_t end) {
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

void Table::raise_peak(const Part& part, size_t begin, size_t end) noexcept {
  raise_peak(kernels().peak(part.values + begin * dim(), (end - begin) * dim()));
  raise_peak(kernels().peak(part.slots + begin * slot_floats(), (end - begin) * slot_floats()));
  for (size_t i = begin; i < end; ++i) {
    const float* const slots = part.slots + i * slot_floats();
    if (!slots_are_in_range(settings_.optimizer, slots, dim())) raise_peak(kInfinite);
  }
}

void Table::fill_rows(const Part& part, const Entries::Id* ids, size_t begin, size_t end) noexcept {
  raise_peak(part, begin, end);
  for (size_t i = begin; i < end; ++i) {
    if (i + 16 < end && ids[i + 16] != Entries::kAbsent)
      prefetch_row(entries_.row(ids[i + 16]), row_floats_);
    if (ids[i] == Entries::kAbsent) continue;
    float* row = entries_.row(ids[i]);
    std::copy_n(part.values + i * dim(), dim(), row);
    std::copy_n(part.slots + i * slot_floats(), slot_floats(), row + dim());
  }
}

void Table::place_change(size_t first_key, size_t first_row) noexcept {
  first_key_ = first_key;
  first_row_ = first_row;
  bytes_wanted_ = 0;
}

void Table::look_up(const Merged& merge, const Step* step) noexcept {
  Entries::Id* const recalled = &storage_->recalled[first_row_];
  find_targets(merge,
               storage_->lookups.recall(pulls_, merge.chunks(), recalled) ? recalled : nullptr);
  arrived_ = plan_arrivals(merge.keys(), merge.size(), step);
}

bool Table::has_room(const Merged& merge, const Step* step, size_t* bytes) noexcept {
  storage_->lookups.forget(&pulls_);
  // Even a refused change can move entries between segments.
  version_ += merge.size() || entries_.evicts();
  while (arrived_) {
    const size_t wanted = *bytes + entries_.bytes_needed(arrivals());
    if (storage_->budget.allows(wanted) || storage_->budget.recovering) {
      *bytes = wanted;
      break;
    }
    if (!entries_.reclaim_all()) {
      bytes_wanted_ = wanted;
      return false;
    }
    look_up(merge, step);
  }
  return true;
}

bool Table::take_memory(const Merged& merge, const Step* step) noexcept {
  while (!entries_.reserve(arrivals(), &storage_->threads)) {
    if (entries_.reclaim_all()) {
      look_up(merge, step);
    } else if (storage_->budget.recovering && reserve_stored()) {
      break;
    } else {
      bytes_wanted_ = entries_.bytes_needed(arrivals());
      return false;
    }
  }
  if (arrived_) entries_.account();  // The step's other tables must see what this one has taken.
  return true;
}

void Table::create_rows(const Merged& merge, bool in_step) noexcept {
  entries_.will_change({merge.keys(), merge.size()}, found());
  float** const rows = targets();
  entries_.touch(found(), rows, merge.size(), in_step);
  entries_.settle(arrivals(), in_step);
  for (const Entries::Arrival& arrival : arrivals()) {
    if (!arrival.count) rows[arrival.position] = entries_.row(arrival.after);
  }
}

// The recovery judges the result by Budget::holds_stored().
bool Table::reserve_stored() noexcept {
  const Overdraft overdraft(&storage_->budget);
  return entries_.reserve(arrivals(), &storage_->threads);
}

void Table::find_targets(const Merged& merge, const Entries::Id* recalled) noexcept {
  storage_->threads.parallel_for(merge.size(), kBatchKeys, [&](size_t begin, size_t end) {
    Entries::Id* const found = this->found();
    float** const targets = this->targets() + begin;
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

// Looks up the keys whose id no pull has found.
void Table::find_rest(const uint64_t* keys, size_t count, Entries::Id* ids) const noexcept {
  for (size_t next = 0; next < count;) {
    uint64_t wanted[kBatchKeys];
    uint32_t positions[kBatchKeys];
    size_t size = 0;
    for (; next < count && size < kBatchKeys; ++next) {
      if (ids[next] != Lookups::kUnknown) continue;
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
  const Entries::Id* const ids = found();
  float* const* const rows = targets();
  Entries::Arrival* const planned = arrivals().data();
  size_t size = 0;
  for (size_t i = 0; i < count; ++i) {
    if (rows[i] || (step && !admission.draws(keys[i], step->clock))) continue;
    const uint32_t seen = entries_.count(ids[i]) + 1;
    const bool admitted = !step || seen >= admission.min_count;
    planned[size++] = {keys[i], static_cast<uint32_t>(i), admitted ? 0 : seen, false,
                       ids[i],  Entries::kAbsent};
  }
  return size;
}

void Table::initialize(uint64_t key, float* row) const noexcept {
  kernels().initialize(&settings_.initializer, key, settings_.dim, reinterpret_cast<char*>(row));
  reset_slots(row);
}

void Table::reset_slots(float* row) const noexcept {
  std::fill_n(row + settings_.dim, row_floats_ - settings_.dim, 0.0f);
  // Only Adagrad and GroupAdagrad have slots that do not start at 0, and those come first.
  if (settings_.optimizer.initial_accumulator != 0) {
    std::fill_n(row + settings_.dim, settings_.dim, settings_.optimizer.initial_accumulator);
  }
}

Digest Table::digest() const noexcept {
  Digest digest;
  for (size_t segment = 0; segment < entries_.segments(); ++segment) {
    uint64_t keys[Entries::kSegmentEntriesMax];
    Entries::Id ids[Entries::kSegmentEntriesMax];
    const float* rows[Entries::kSegmentEntriesMax];
    const size_t count = entries_.list(segment, keys, ids);
    entries_.visit_rows(ids, count, [&](size_t i, const float* row) { rows[i] = row; });
    const auto fetch = [&](size_t i) { prefetch_row(rows[i], row_floats_); };
    with_prefetch(count, row_floats_, fetch, [&](size_t i) {
      if (rows[i]) {
        digest.add_row(keys[i], {rows[i], row_floats_}, {});
      } else if (const uint32_t seen = entries_.count(ids[i])) {
        digest.add_counter(keys[i], seen);
      }
    });
  }
  return digest;
}

}  // namespace stepwire
