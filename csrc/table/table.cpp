#include "table/table.hpp"

#include "base/float_mode.hpp"
#include "kernels/prefetch.hpp"

namespace stepwire {

namespace {

constexpr size_t kBatchKeys = 512;

// How many rows make a piece of work worth handing to another thread: some tens of microseconds.
size_t piece_rows(size_t floats) noexcept {
  return std::clamp<size_t>(32768 / floats, 1, kBatchKeys);
}

}  // namespace

Table::Table(const TableSettings& settings, Crew* crew) noexcept
    : settings_(settings),
      crew_(crew),
      row_floats_(floats_per_row(settings.optimizer.kind, settings.dim)),
      rows_(row_floats_ * sizeof(float)) {}

void Table::pull(const uint64_t* keys, size_t count, bool initial, char* out) const noexcept {
  const StandardFloats standard;
  const size_t row_bytes = settings_.dim * sizeof(float);
  crew_->share(count, piece_rows(settings_.dim), [&](size_t begin, size_t end) {
    for (; begin < end; begin += kBatchKeys) {
      pull_batch(keys + begin, std::min(kBatchKeys, end - begin), initial, out + begin * row_bytes);
    }
  });
}

void Table::pull_batch(const uint64_t* keys, size_t count, bool initial, char* out) const noexcept {
  const size_t row_bytes = settings_.dim * sizeof(float);
  uint32_t found[kBatchKeys];
  const float* rows[kBatchKeys];
  index_.find(keys, count, found);
  for (size_t i = 0; i < count; ++i) {
    rows[i] = found[i] == Index::kAbsent ? nullptr : rows_.at<float>(found[i]);
    if (rows[i]) continue;
    if (initial) {
      kernels().initialize(&settings_.initializer, keys[i], settings_.dim, out + i * row_bytes);
    } else {
      std::memset(out + i * row_bytes, 0, row_bytes);
    }
  }
  kernels().gather(rows, count, settings_.dim, out);
}

bool Table::apply(const Merge& merge, const Step& step) noexcept {
  const size_t count = merge.size();
  if (!found_.reserve(count) || !absent_.reserve(count) || !targets_.reserve(count)) return false;
  const StandardFloats standard;
  crew_->share(count, kBatchKeys, [&](size_t begin, size_t end) {
    index_.find(merge.keys() + begin, end - begin, &found_[begin]);
  });
  if (!create_absent(merge.keys(), count)) return false;
  // The keys are unique, so each row is some one thread's, and the bits do not depend on whose.
  crew_->share(count, piece_rows(row_floats_), [&](size_t begin, size_t end) {
    for (size_t i = begin; i < end; ++i) targets_[i] = rows_.at<float>(found_[i]);
    kernels().update(&settings_.optimizer, &step, &targets_[begin], merge.sums() + begin,
                     end - begin, settings_.dim);
  });
  return true;
}

bool Table::create_absent(const uint64_t* keys, size_t count) noexcept {
  constexpr size_t kAhead = 16;
  size_t absent = 0;
  for (size_t i = 0; i < count; ++i) {
    if (found_[i] == Index::kAbsent) absent_[absent++] = i;
  }
  for (size_t n = 0; n < absent; ++n) {
    if (n + kAhead < absent) index_.prefetch(keys[absent_[n + kAhead]]);
    const uint64_t key = keys[absent_[n]];
    const uint32_t row = rows_.take();
    if (row == Slabs::kNone || !index_.insert(key, row)) {
      if (row != Slabs::kNone) rows_.give(row);
      while (n--) rows_.give(index_.erase(keys[absent_[n]]));
      return false;
    }
    found_[absent_[n]] = row;
    initialize(key, rows_.at<float>(row));
  }
  return true;
}

void Table::initialize(uint64_t key, float* row) const noexcept {
  kernels().initialize(&settings_.initializer, key, settings_.dim, reinterpret_cast<char*>(row));
  std::fill(row + settings_.dim, row + row_floats_, settings_.optimizer.initial_accumulator);
}

Digest Table::digest() const noexcept {
  Digest digest;
  const RowPrefetcher prefetcher(row_floats_);
  for (size_t segment = 0; segment < index_.segment_count(); ++segment) {
    uint64_t keys[Index::kSegmentEntriesMax];
    const float* rows[Index::kSegmentEntriesMax];
    size_t count = 0;
    index_.for_each(segment, [&](uint64_t key, uint32_t row) {
      keys[count] = key;
      rows[count++] = rows_.at<float>(row);
    });
    for (size_t i = 0; i < count; ++i) {
      if (i + prefetcher.ahead < count) prefetcher.fetch(rows[i + prefetcher.ahead]);
      digest.add(keys[i], rows[i], row_floats_);
    }
  }
  return digest;
}

}  // namespace stepwire
