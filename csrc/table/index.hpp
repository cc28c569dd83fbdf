#pragma once

#include "base/hash.hpp"
#include "base/prefetch.hpp"
#include "table/slabs.hpp"

namespace stepwire {

// Maps any 64-bit key to a 32-bit value, by extendible hashing: a directory leads to a segment of
// fixed size, and a full segment splits in two. So it grows 64 KiB at a time, and never stalls or
// doubles. A lookup reads one cache line nearly always.
class Index {
 public:
  static constexpr uint32_t kAbsent = UINT32_MAX;
  static constexpr size_t kBucketEntries = 5;
  static constexpr size_t kSegmentBuckets = 1023;
  // A fuller segment would make lookups of absent keys walk over many buckets.
  static constexpr size_t kSegmentEntriesMax = 4096;

  explicit Index(Budget* budget) noexcept : segments_(sizeof(Segment), budget) {}

  // Writes each key's value, or kAbsent. Fetches many buckets from memory at once.
  void find(const uint64_t* keys, size_t count, uint32_t* values) const noexcept;
  // The key must be absent. Returns false, with no entry changed, when memory is short.
  [[nodiscard]] bool insert(uint64_t key, uint32_t value) noexcept;
  // Threads may insert at once, each the keys of its own part. `parts` is a power of two.
  size_t part_of(uint64_t key, size_t parts) const noexcept {
    return reinterpret_cast<uintptr_t>(locate(key).segment) / sizeof(Segment) & (parts - 1);
  }
  // This is their insert(). It returns false in place of a split, and leaves the counting to
  // note_inserts().
  [[nodiscard]] bool try_insert(uint64_t key, uint32_t value) noexcept;
  void note_inserts(size_t count) noexcept { size_max_ = std::max(size_max_, size_ += count); }
  // replace() and erase() need the key to be present, and return the value that it had.
  uint32_t replace(uint64_t key, uint32_t value) noexcept;
  uint32_t erase(uint64_t key) noexcept;
  // Sets a key's value, or erases the key if that is kAbsent, and tells what it had. Returns false
  // when memory is short.
  [[nodiscard]] bool put(uint64_t key, uint32_t value, uint32_t* before) noexcept;
  void prefetch_for_put(uint64_t key) const noexcept {
    if (!segment_count()) return;
    const Location at = locate(key);
    prefetch_to_write(at.home());
    prefetch_to_write(after(at.home()));
    prefetch_to_write(&at.segment->entries);
  }
  void prefetch(uint64_t key) const noexcept {
    if (segment_count()) stepwire::prefetch(locate(key).home());
  }

  size_t bytes() const noexcept { return segments_.bytes(); }
  // The least that the index must grow by to hold this many keys in all.
  size_t bytes_needed(size_t keys) const noexcept {
    const size_t segments = (keys + kSegmentEntriesMax - 1) / kSegmentEntriesMax;
    return segments_.bytes_needed(std::max(segments, segment_count()) - segment_count());
  }
  // No salt lets this many keys take less. Segments end up 67 to 71% full, and this assumes 75%.
  static size_t least_bytes(size_t keys) noexcept {
    return std::max<size_t>(keys / (kSegmentEntriesMax / 4 * 3), keys != 0) * sizeof(Segment);
  }
  // How much of bytes() the luckiest salt could have saved.
  size_t slack_bytes() const noexcept {
    return bytes() - std::min(bytes(), least_bytes(size_max_));
  }
  size_t segment_count() const noexcept { return segments_.size(); }
  // Writes the entries of some buckets of one segment, and returns how many there are.
  size_t list(size_t segment, size_t first_bucket, size_t buckets, uint64_t* keys,
              uint32_t* values) const noexcept;

 private:
  static constexpr size_t kBatch = 2048;

  struct alignas(kCacheLineBytes) Bucket {
    uint64_t keys[kBucketEntries];
    uint32_t values[kBucketEntries];  // The values from `used` on are kAbsent.
    uint16_t used;
    uint16_t passed;  // So many entries found the bucket full and went on. Lookups stop at 0.

    // The key's place, or at least `used`.
    size_t place_of(uint64_t key) const noexcept {
      unsigned matches = 1u << kBucketEntries;
      for (size_t i = 0; i < kBucketEntries; ++i) matches |= unsigned{keys[i] == key} << i;
      return __builtin_ctz(matches);
    }
    // The search has no branch, as which entry matches cannot be predicted.
    uint32_t value_of(uint64_t key) const noexcept {
      uint32_t value = kAbsent;
      for (size_t i = kBucketEntries; i--;) {
        uint32_t candidate = values[i];
        asm(""
            : "+r"(candidate));  // The barrier keeps the compiler from branching around the load.
        value = __builtin_expect_with_probability(keys[i] == key, true, 0.5) ? candidate : value;
      }
      return value;
    }
  };
  struct Segment {
    Bucket buckets[kSegmentBuckets];
    uint32_t entries;
    uint32_t depth;  // How many leading bits of their route its keys share.

    void clear(uint32_t new_depth) noexcept {
      std::ranges::fill(buckets, Bucket{{}, {kAbsent, kAbsent, kAbsent, kAbsent, kAbsent}, 0, 0});
      entries = 0;
      depth = new_depth;
    }
  };
  static_assert(sizeof(Bucket) == kCacheLineBytes && sizeof(Segment) == 64 << 10);

  struct Location {
    Segment* segment;
    size_t bucket;

    Bucket* home() const noexcept { return segment->buckets + bucket; }
    void advance() noexcept { bucket = bucket + 1 == kSegmentBuckets ? 0 : bucket + 1; }
  };

  // 63 bits that choose the segment. They are bent to be twice as dense at one end as at the
  // other: with even bits all segments would fill, and split, during the same few steps.
  static uint64_t route(uint64_t hash) noexcept {
    const uint64_t x = hash >> 32;
    return (2 * x + (x * x >> 32)) * ((uint64_t{1} << 31) / 3);
  }
  size_t directory_place(uint64_t hash) const noexcept { return route(hash) >> (63 - depth_); }
  // This hash is shorter than mix64, and mixes the upper bits of each half, which are all we use.
  uint64_t hash(uint64_t key) const noexcept {
    return folded_product(key ^ salt_, kGolden64) * kGolden64;
  }
  Location locate(uint64_t key) const noexcept {
    const uint64_t h = hash(key);
    return {directory_[directory_place(h)], (h & UINT32_MAX) * kSegmentBuckets >> 32};
  }

  // Segments lie on multiples of their size, so a bucket's address tells whether it is the last.
  static const Bucket* after(const Bucket* bucket) noexcept {
    const size_t number = reinterpret_cast<uintptr_t>(bucket) % sizeof(Segment) / sizeof(Bucket);
    return bucket + 1 - (number + 1 == kSegmentBuckets) * kSegmentBuckets;
  }

  void find_batch(const uint64_t* keys, size_t count, uint32_t* values) const noexcept;
  Segment* add_segment(uint32_t depth) noexcept;
  bool split(uint64_t key) noexcept;
  static void place(Location at, uint64_t key, uint32_t value) noexcept;

  const uint64_t salt_ = fresh_salt();
  Slabs segments_;
  Array<Segment*> directory_;
  uint32_t depth_ = 0;
  size_t size_ = 0;
  size_t size_max_ = 0;
};

}  // namespace stepwire
