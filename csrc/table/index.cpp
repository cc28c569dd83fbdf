#include "table/index.hpp"

#include <span>
#include <utility>

namespace stepwire {

void Index::find(const uint64_t* keys, size_t count, uint32_t* values) const noexcept {
  if (!segment_count()) return std::fill(values, values + count, kAbsent);
  for (size_t done = 0; done < count; done += kBatch) {
    find_batch(keys + done, std::min(kBatch, count - done), values + done);
  }
}

// The search goes in passes, so that no branch and no store's address waits for a bucket: either
// would keep the CPU from having many buckets on their way at once.
void Index::find_batch(const uint64_t* keys, size_t count, uint32_t* values) const noexcept {
  const Bucket* buckets[kBatch];
  for (size_t i = 0; i < count; ++i) buckets[i] = locate(keys[i]).home();
  const auto fetch = [&](size_t i) { stepwire::prefetch(buckets[i]); };
  with_prefetch(count, sizeof(Bucket) / sizeof(float), fetch,
                [&](size_t i) { values[i] = buckets[i]->value_of(keys[i]); });

  uint16_t open[kBatch];  // The keys that may yet be in a later bucket.
  size_t open_count = 0;
  for (size_t i = 0; i < count; ++i) {
    open[open_count] = i;
    open_count += values[i] == kAbsent;
  }
  // The rounds are bounded, as after many erasures some entry may have passed every bucket.
  for (size_t round = 1; open_count && round < kSegmentBuckets; ++round) {
    size_t going_on = 0;
    for (const size_t i : std::span(open, open_count)) {
      if (!buckets[i]->passed) continue;
      stepwire::prefetch(buckets[i] = after(buckets[i]));
      open[going_on++] = i;
    }
    for (const size_t i : std::span(open, going_on)) values[i] = buckets[i]->value_of(keys[i]);
    open_count = 0;
    for (const size_t i : std::span(open, going_on)) {
      open[open_count] = i;
      open_count += values[i] == kAbsent;
    }
  }
}

bool Index::insert(uint64_t key, uint32_t value) noexcept {
  if (!segment_count() && !(directory_.reserve(1) && (directory_[0] = add_segment(0))))
    return false;
  while (!try_insert(key, value)) {
    if (!split(key)) return false;
  }
  note_inserts(1);
  return true;
}

bool Index::try_insert(uint64_t key, uint32_t value) noexcept {
  const Location at = locate(key);
  if (at.segment->entries == kSegmentEntriesMax) return false;
  place(at, key, value);
  return true;
}

bool Index::put(uint64_t key, uint32_t value, uint32_t* before) noexcept {
  *before = kAbsent;
  if (segment_count()) {
    const Bucket* bucket = locate(key).home();
    for (size_t round = 0; round < kSegmentBuckets; ++round, bucket = after(bucket)) {
      *before = bucket->value_of(key);
      if (*before != kAbsent || !bucket->passed) break;
    }
  }
  if (*before == kAbsent) return value == kAbsent || insert(key, value);
  value == kAbsent ? erase(key) : replace(key, value);
  return true;
}

size_t Index::list(size_t segment, size_t first_bucket, size_t buckets, uint64_t* keys,
                   uint32_t* values) const noexcept {
  size_t count = 0;
  for (const Bucket& bucket :
       std::span(segments_.at<Segment>(segment)->buckets + first_bucket, buckets)) {
    std::copy_n(bucket.keys, bucket.used, keys + count);
    std::copy_n(bucket.values, bucket.used, values + count);
    count += bucket.used;
  }
  return count;
}

uint32_t Index::replace(uint64_t key, uint32_t value) noexcept {
  for (Location at = locate(key);; at.advance()) {
    const size_t place = at.home()->place_of(key);
    if (place < at.home()->used) return std::exchange(at.home()->values[place], value);
  }
}

uint32_t Index::erase(uint64_t key) noexcept {
  for (Location at = locate(key);; at.advance()) {
    Bucket& bucket = *at.home();
    const size_t place = bucket.place_of(key);
    if (place >= bucket.used) {
      --bucket.passed;
      continue;
    }
    const uint32_t value = bucket.values[place];
    --bucket.used;
    bucket.keys[place] = bucket.keys[bucket.used];
    bucket.values[place] = bucket.values[bucket.used];
    bucket.values[bucket.used] = kAbsent;
    --at.segment->entries;
    --size_;
    return value;
  }
}

void Index::place(Location at, uint64_t key, uint32_t value) noexcept {
  for (; at.home()->used == kBucketEntries; at.advance()) ++at.home()->passed;
  Bucket& bucket = *at.home();
  bucket.keys[bucket.used] = key;
  bucket.values[bucket.used++] = value;
  ++at.segment->entries;
}

Index::Segment* Index::add_segment(uint32_t depth) noexcept {
  const uint32_t number = segments_.take();
  if (number == Slabs::kNone) return nullptr;
  Segment* segment = segments_.at<Segment>(number);
  segment->clear(depth);
  return segment;
}

bool Index::split(uint64_t key) noexcept {
  Segment* const full = locate(key).segment;
  if (full->depth == depth_) {
    const size_t size = size_t{1} << depth_;
    if (depth_ == 32 || !directory_.reserve(2 * size, size)) return false;
    for (size_t i = 2 * size; i--;) directory_[i] = directory_[i / 2];
    ++depth_;
  }
  const uint32_t depth = full->depth + 1;
  Segment* const upper = add_segment(depth);
  if (!upper) return false;
  const size_t half = size_t{1} << (depth_ - depth);
  const size_t first = directory_place(hash(key)) & ~(2 * half - 1);
  std::fill_n(directory_.data() + first + half, half, upper);

  const Segment before = *full;
  full->clear(depth);
  for (const Bucket& bucket : before.buckets) {
    for (size_t i = 0; i < bucket.used; ++i)
      place(locate(bucket.keys[i]), bucket.keys[i], bucket.values[i]);
  }
  return true;
}

}  // namespace stepwire
