#pragma once

#include <span>

#include "base/hash.hpp"
#include "base/scratch.hpp"
#include "base/thread_pool.hpp"
#include "kernels/kernels.hpp"

namespace stepwire {

// Borrowed keys, with a gradient for each.
struct Rows {
  const uint64_t* keys;
  float* grads;
  size_t count;
  Magnitude peak = kInfinite;  // No gradient is larger. The default makes the step slower.
  // The gradients are in a client's memory. They are not written to, and `peak` is only its word.
  bool is_shared = false;
  // A key's terms are summed within each run of chunks that have one rank, and then the runs are.
  uint32_t rank = 0;
};

size_t count_rows(std::span<const Rows> chunks) noexcept;

enum class MergeResult { kMerged, kOverflow, kNoMemory };

// One table's step: its unique keys, each with the sum of its gradients. They are in order of first
// appearance, unless threads have shared the merge. It is a view of the Merge that made it, and of
// that one's chunks.
class Merged {
 public:
  size_t size() const noexcept { return size_; }
  uint32_t dim() const noexcept { return dim_; }
  const uint64_t* keys() const noexcept { return keys_; }
  // The chunks, and the row where each key first appears, counted over all of them.
  std::span<const Rows> chunks() const noexcept { return chunks_; }
  const uint32_t* origins() const noexcept { return origins_; }
  // The sums are not yet divided, and -0.0 may stand for +0.0.
  const float* const* sums() const noexcept { return sums_; }
  // Some sums are in a client's memory, so they must be read with the bound that this gives.
  bool is_shared() const noexcept { return is_shared_; }
  Sums sums_from(size_t first) const noexcept {
    return {sums_ + first, is_shared_ ? peak_ : kInfinite};
  }
  // Moves the sums to `room`, where no client can change them.
  void make_private(float* room, ThreadPool* threads) noexcept;
  // No sum is larger than this.
  Magnitude peak() const noexcept { return peak_; }
  // After keep_last(), which does not look at the rows, a caller that knows their peak may set it.
  void set_peak(Magnitude peak) noexcept { peak_ = peak; }
  // The merged gradients as one array, for a store that wants them so.
  void write_means(uint32_t divisor, float* out) const noexcept;
  // Returns the merged gradients in scratch memory, or null when memory is short.
  const float* means(uint32_t divisor) const noexcept;
  // After kOverflow, returns a key whose sum is not finite.
  uint64_t overflowed_key() const noexcept;

 private:
  friend class Merge;

  uint64_t* keys_ = nullptr;
  const float** sums_ = nullptr;
  uint32_t* origins_ = nullptr;
  std::span<const Rows> chunks_;
  Scratch::Of<float>* means_ = nullptr;
  size_t size_ = 0;
  uint32_t dim_ = 0;
  Magnitude peak_ = 0;
  bool is_shared_ = false;
};

// Merges steps, and is the view of its latest result. A key's sum is made in place of its first
// gradient, unless that is shared, so the chunks change, and must outlive the use of the result.
// The result also ends when `scratch` is trimmed.
class Merge : public Merged {
 public:
  Scratch scratch;

  MergeResult run(std::span<const Rows> chunks, uint32_t dim) noexcept;
  // Merges with a key's last row in place of its sum, so no row changes. Returns false when memory
  // is short.
  [[nodiscard]] bool keep_last(const uint64_t* keys, const float* rows, size_t count,
                               uint32_t dim) noexcept;

  // Where one of a step's tables comes, and how many rows and private sums those before it have.
  struct Place {
    size_t table, first_row, first_float;
  };
  // How many floats a table may need for the sums of keys that repeat.
  static size_t private_floats(std::span<const Rows> chunks, uint32_t dim) noexcept;
  // Begins a step of several tables, which ends at `end`. Returns false when memory is short.
  [[nodiscard]] bool begin(Place end) noexcept;
  // Merges one table. Several threads may call it at once, or their owner may give `threads`.
  MergeResult add(std::span<const Rows> chunks, uint32_t dim, Place place, Merged* result,
                  ThreadPool* threads = nullptr) noexcept;

 private:
  // A large table's keys are split by a hash into groups, which are merged side by side.
  static constexpr size_t kGroupsMax = 8, kGroupedRowsMin = 8192;

  // Some rows that no others share a key with. They are `count` of the arrays, from `first` on.
  struct Group {
    size_t first, count;
    uint32_t* room;       // The search works here, and then the unique rows' positions come first.
    float* private_sums;  // Only shared gradients have private sums.
    const uint32_t* positions = nullptr;  // Without these, the group has all the table's rows.
    size_t unique = 0;
    Magnitude peak = 0;
  };

  // Starts a result in its stretch of the arrays.
  void point_at(Place place, uint32_t dim, Merged* result) noexcept;
  Group group_at(Place place, size_t number, size_t start, size_t count,
                 const Merged& result) noexcept;
  void add_in_groups(Place place, Merged* result, ThreadPool* threads) noexcept;
  void sum_repeats(Group* group, const Merged& result) noexcept;
  void order_by_rank(const Group& group, std::span<const Rows> chunks) noexcept;

  uint64_t salt_ = fresh_salt();
  // The next three arrays have the results.
  Scratch::Of<uint64_t> all_keys_{&scratch};
  Scratch::Of<const float*> all_sums_{&scratch};
  Scratch::Of<uint32_t> all_origins_{&scratch};
  // The next five arrays have an item for each row, group by group.
  Scratch::Of<uint64_t> keys_of_rows_{&scratch};
  Scratch::Of<float*> grads_{&scratch};
  Scratch::Of<uint32_t> positions_{&scratch};  // Positions count over the table's chunks.
  Scratch::Of<uint32_t> firsts_{&scratch};     // The group's first row that has the same key.
  Scratch::Of<Repeat> repeats_{&scratch};
  Scratch::Of<uint32_t> search_{&scratch};
  Scratch::Of<float> private_sums_{&scratch};
  Scratch::Of<float> all_means_{&scratch};
};

}  // namespace stepwire
