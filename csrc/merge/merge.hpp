#pragma once

#include <span>

#include "base/array.hpp"
#include "base/hash.hpp"
#include "kernels/kernels.hpp"

namespace stepwire {

// Borrowed keys, with a gradient for each.
struct Rows {
  const uint64_t* keys;
  float* grads;
  size_t count;
};

enum class MergeResult { kMerged, kOverflow, kNoMemory };

// A step's unique keys, in order of first appearance, each with the sum of its gradients.
// A key's sum is made in place of its first gradient, so the chunks change, and must outlive the
// use of the result. Memory is kept from one step to the next.
class Merge {
 public:
  MergeResult run(std::span<const Rows> chunks, uint32_t dim) noexcept;
  // As run(), but a key's last row stands for its sum, and no row changes. False when memory is
  // short.
  [[nodiscard]] bool keep_last(const uint64_t* keys, const float* rows, size_t count,
                               uint32_t dim) noexcept;

  size_t size() const noexcept { return size_; }
  const uint64_t* keys() const noexcept { return keys_.data(); }
  // After run(): its chunks, and the row where each key first appears, counted over all of them.
  std::span<const Rows> chunks() const noexcept { return chunks_; }
  const uint32_t* origins() const noexcept { return origins_.data(); }
  // Not yet divided, and -0.0 may stand for +0.0.
  const float* const* sums() const noexcept { return sums_.data(); }
  // The merged gradients as one array, for a store that wants them so.
  void write_means(uint32_t divisor, float* out) const noexcept;
  // After kOverflow: a key whose sum is not finite.
  uint64_t overflowed_key() const noexcept;

 private:
  bool reserve(size_t rows) noexcept;
  void find_firsts(size_t rows) noexcept;

  uint64_t salt_ = fresh_salt();
  uint32_t dim_ = 0;
  size_t size_ = 0;
  Array<uint64_t> keys_;  // Every row's at first, and then the unique ones.
  Array<const float*> sums_;
  std::span<const Rows> chunks_;
  Array<uint32_t> origins_;
  Array<uint32_t> firsts_;  // For each row, the first row that has its key.
  Array<float*> grads_;     // For each row.
  Array<Repeat> repeats_;
  Array<uint32_t> slots_;
  Array<uint32_t> unsettled_;
};

}  // namespace stepwire
