#include "table/dump.hpp"

#include <bit>

namespace stepwire {
namespace {

constexpr size_t kBatchKeys = 2048;

// Rows and counters are each numbered from 0, and take turns in the bitmap.
size_t bit_of(Entries::Id id) noexcept { return std::rotl(id, 1); }

}  // namespace

Dump::Dump(const Table& table) noexcept
    : entries_(table.entries()), dim_(table.dim()), slot_floats_(table.slot_floats()) {}

bool Dump::compare(const uint64_t* keys, const uint64_t* fingerprints, size_t count) noexcept {
  for (size_t done = 0; done < count; done += kBatchKeys) {
    const size_t size = std::min(kBatchKeys, count - done);
    Entries::Id ids[kBatchKeys];
    const float* rows[kBatchKeys];
    entries_.find(keys + done, size, ids);
    entries_.visit_rows(ids, size, [&](size_t i, const float* row) { rows[i] = row; });
    bool fits = true;
    const auto fetch = [&](size_t i) { prefetch_row(rows[i], dim_ + slot_floats_); };
    with_prefetch(size, dim_ + slot_floats_, fetch, [&](size_t i) {
      const uint64_t key = keys[done + i], before = fingerprints[done + i];
      if (rows[i] || entries_.count(ids[i])) {
        fits &= mark(ids[i], fingerprint_of(ids[i], rows[i]) == before);
        return;
      }
      uint32_t found;
      gone_.find(&key, 1, &found);
      if (before == kDeletedFingerprint && found != Index::kAbsent) gone_.erase(key);
      if (before != kDeletedFingerprint && found == Index::kAbsent) fits &= gone_.insert(key, 0);
    });
    if (!fits) return false;
  }
  return true;
}

uint64_t Dump::fingerprint_of(Entries::Id id, const float* row) const noexcept {
  const int64_t touched = entries_.evicts() ? entries_.touched(id) : 0;
  return row ? row_fingerprint(row, dim_, row + dim_, slot_floats_, touched)
             : counter_fingerprint(entries_.count(id), touched);
}

bool Dump::mark(Entries::Id id, bool unchanged) noexcept {
  const size_t bit = bit_of(id), bytes = bit / 8 + 1;
  if (bytes > unchanged_bytes_) {
    if (!unchanged_.reserve(bytes, unchanged_bytes_)) return false;
    std::fill(&unchanged_[unchanged_bytes_], &unchanged_[bytes], 0);
    unchanged_bytes_ = bytes;
  }
  uint8_t& byte = unchanged_[bit / 8];
  byte = (byte & ~(1 << bit % 8)) | unchanged << bit % 8;
  return true;
}

bool Dump::is_unchanged(Entries::Id id) const noexcept {
  const size_t bit = bit_of(id);
  return bit / 8 < unchanged_bytes_ && (unchanged_[bit / 8] >> bit % 8 & 1);
}

bool Dump::refill() noexcept {
  const size_t gone = gone_.segment_count();
  if (next_segment_ == gone + entries_.parts()) return false;
  listed_ = next_segment_ < gone
                ? gone_.list(next_segment_, 0, Index::kSegmentBuckets, listed_keys_, listed_ids_)
                : entries_.list(next_segment_ - gone, listed_keys_, listed_ids_);
  taken_ = 0;
  ++next_segment_;
  return true;
}

bool Dump::select(size_t entries, Part* part) noexcept {
  if (!rows_.reserve(entries) || !counters_.reserve(entries) || !deleted_.reserve(entries)) {
    return false;
  }
  size_t rows = 0, counters = 0, deletions = 0;
  while (rows + counters + deletions < entries && (taken_ < listed_ || refill())) {
    const size_t count = std::min(listed_ - taken_, entries - rows - counters - deletions);
    const uint64_t* keys = listed_keys_ + taken_;
    const Entries::Id* ids = listed_ids_ + taken_;
    taken_ += count;
    if (next_segment_ <= gone_.segment_count()) {
      std::copy_n(keys, count, &deleted_[deletions]);
      deletions += count;
      continue;
    }
    entries_.visit_rows(ids, count, [&](size_t i, const float* row) {
      if (is_unchanged(ids[i])) return;
      if (row) {
        rows_[rows++] = {keys[i], ids[i]};
      } else if (entries_.count(ids[i])) {
        counters_[counters++] = {keys[i], ids[i]};
      }
    });
  }
  part->rows = rows, part->counters = counters, part->deletions = deletions;
  return true;
}

void Dump::copy(const Part& part) const noexcept {
  const size_t floats = dim_ + slot_floats_;
  const auto fetch = [&](size_t i) { prefetch_row(entries_.row(rows_[i].id), floats); };
  with_prefetch(part.rows, floats, fetch, [&](size_t i) {
    const float* row = entries_.row(rows_[i].id);
    part.keys[i] = rows_[i].key;
    std::copy_n(row, dim_, part.values + i * dim_);
    std::copy_n(row + dim_, slot_floats_, part.slots + i * slot_floats_);
    if (part.touched) part.touched[i] = entries_.touched(rows_[i].id);
  });
  for (size_t i = 0; i < part.counters; ++i) {
    part.counter_keys[i] = counters_[i].key;
    part.counts[i] = entries_.count(counters_[i].id);
    if (part.counter_touched) part.counter_touched[i] = entries_.touched(counters_[i].id);
  }
  std::copy_n(deleted_.data(), part.deletions, part.deleted);
}

}  // namespace stepwire
