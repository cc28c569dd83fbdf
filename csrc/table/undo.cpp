#include "table/undo.hpp"

#include <numeric>
#include <utility>

namespace stepwire {

void UndoRecord::confirm() noexcept {
  size_ = sorted_ = 0;
  is_complete_ = has_retreated_ = false;
  entries_.confirm();
}

void UndoRecord::release() noexcept {
  confirm();
  // An empty table may end on any thread, and must then leave the budget alone.
  if (capacity_) budget_->used -= bytes();
  capacity_ = 0;
  keys_.release(), had_.release(), stamps_.release(), rows_.release(), by_key_.release();
}

bool UndoRecord::reserve(size_t keys) noexcept {
  // Above this, one outsized step's memory is given back.
  constexpr size_t kKeptBytesMax = 1 << 20;
  if (keys <= capacity_ && (keys >= capacity_ / 4 || bytes() <= kKeptBytesMax)) return true;
  release();
  // Steps vary a little in size, and fresh memory costs page faults.
  if (grow(keys + keys / 8) || grow(keys)) return true;
  const Overdraft overdraft(budget_);
  return budget_->recovering && grow(keys);
}

bool UndoRecord::grow(size_t capacity) noexcept {
  if (capacity <= capacity_) return true;
  if (!budget_->allows(bytes_needed(capacity)) || !keys_.reserve(capacity, size_) ||
      !had_.reserve(capacity, size_) || !stamps_.reserve(capacity, size_) ||
      !rows_.reserve(capacity * row_floats_, size_ * row_floats_) || !by_key_.reserve(capacity)) {
    return false;
  }
  budget_->used += bytes_needed(capacity);
  capacity_ = capacity;
  sorted_ = 0;
  return true;
}

float* UndoRecord::begin(std::span<const uint64_t> keys, const Entries::Id* ids, float* const* rows,
                         std::span<const Entries::Arrival> arrivals) noexcept {
  size_ = keys.size();
  std::copy_n(keys.data(), size_, keys_.data());
  uint32_t* const had = had_.data();
  for (size_t i = 0; i < keys.size(); ++i) had[i] = rows[i] ? kRow : kUnchanged;
  for (const Entries::Arrival& arrival : arrivals) {
    const uint32_t count = entries_.count(arrival.before);
    had[arrival.position] = count ? count : kNothing;
  }
  for (size_t i = 0; entries_.evicts() && i < size_; ++i) {
    if (had[i] < kUnchanged) stamps_[i] = entries_.stamp_of(ids[i]);
  }
  return rows_.data();
}

void UndoRecord::take_out(uint64_t key) noexcept {
  if (!size_) return;
  uint32_t *const first = by_key_.data(), *const end = first + size_;
  if (std::exchange(sorted_, size_) != size_) {
    std::iota(first, end, 0);
    std::sort(first, end, [&](uint32_t a, uint32_t b) { return keys_[a] < keys_[b]; });
  }
  const uint32_t* found = std::partition_point(first, end, [&](auto i) { return keys_[i] < key; });
  if (found != end && keys_[*found] == key) had_[*found] = kUnchanged;
}

bool UndoRecord::apply() noexcept {
  // Memory is only needed for entries that a recovery has brought back into the record.
  const Overdraft overdraft(budget_);
  if (!has_retreated_ && !(has_retreated_ = entries_.retreat())) return false;
  for (size_t i = 0; i < size_; ++i) {
    if (had_[i] == kNothing) entries_.erase(keys_[i]);
    if (had_[i] >= kUnchanged) continue;
    const Entries::Id id = entries_.put(keys_[i], had_[i], entries_.evicts() ? stamps_[i] : 0);
    if (id == Entries::kAbsent) return false;
    if (had_[i] == kRow) std::copy_n(&rows_[i * row_floats_], row_floats_, entries_.row(id));
  }
  entries_.finish_retreat();
  release();
  return true;
}

float* UndoRecord::append(uint64_t key, uint32_t had, uint32_t stamp) noexcept {
  keys_[size_] = key;
  had_[size_] = had;
  stamps_[size_] = stamp;
  return &rows_[size_++ * row_floats_];
}

bool UndoRecord::complete() noexcept {
  if (is_complete_) return true;
  const Overdraft overdraft(budget_);
  if (!grow(size_ + entries_.revivable())) return false;
  entries_.visit_revivable([&](uint64_t key, const float* row, uint32_t count, uint32_t stamp) {
    float* const copy = append(key, count, stamp);
    if (row) std::copy_n(row, row_floats_, copy);
  });
  return is_complete_ = true;
}

void UndoRecord::count(size_t first, size_t end, Part* part) const noexcept {
  part->rows = part->counters = part->deletions = 0;
  for (size_t i = first; i < end; ++i) {
    if (had_[i] == kUnchanged) continue;
    ++(had_[i] == kRow ? part->rows : had_[i] == kNothing ? part->deletions : part->counters);
  }
}

void UndoRecord::copy(size_t first, size_t end, const Part& part) const noexcept {
  size_t rows = 0, counters = 0, deletions = 0;
  for (size_t i = first; i < end; ++i) {
    if (had_[i] == kNothing) {
      part.deleted[deletions++] = keys_[i];
    } else if (had_[i] == kRow) {
      const float* const row = &rows_[i * row_floats_];
      std::copy_n(row, dim_, part.values + rows * dim_);
      std::copy_n(row + dim_, part.slot_floats, part.slots + rows * part.slot_floats);
      if (part.touched) part.touched[rows] = entries_.clock_of(stamps_[i]);
      part.keys[rows++] = keys_[i];
    } else if (had_[i] != kUnchanged) {
      part.counts[counters] = had_[i];
      if (part.counter_touched) part.counter_touched[counters] = entries_.clock_of(stamps_[i]);
      part.counter_keys[counters++] = keys_[i];
    }
  }
}

bool UndoRecord::add(const Part& part) noexcept {
  const Overdraft overdraft(budget_);
  if (!grow(size_ + part.rows + part.counters + part.deletions)) return false;
  for (size_t i = 0; i < part.deletions; ++i) append(part.deleted[i], kNothing, 0);
  for (size_t i = 0; i < part.rows; ++i) {
    float* const row = append(part.keys[i], kRow, part.touched ? part.touched[i] : 0);
    std::copy_n(part.values + i * dim_, dim_, row);
    std::copy_n(part.slots + i * part.slot_floats, part.slot_floats, row + dim_);
  }
  for (size_t i = 0; i < part.counters; ++i) {
    append(part.counter_keys[i], part.counts[i],
           part.counter_touched ? part.counter_touched[i] : 0);
  }
  return true;
}

}  // namespace stepwire
