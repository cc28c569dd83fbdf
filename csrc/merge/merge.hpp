#pragma once

#include <span>

#include "base/array.hpp"
#include "base/hash.hpp"
#include "kernels/kernels.hpp"

namespace stepwire {

// Borrowed keys, with a gradient for each.
struct Rows {
  const uint64_t* keys;
  const float* grads;
  size_t count;
};

enum class MergeResult { kMerged, kOverflow, kNoMemory };

// A step's unique keys, in order of first appearance, each with the sum of its gradients.
// The sum of a key that occurs once is not copied: it is read from its chunk, so the chunks must
// outlive the use of the result. Memory is kept from one step to the next.
class Merge {
 public:
  MergeResult run(std::span<const Rows> chunks, uint32_t dim) noexcept;
  // As run(), but a key's last row stands in place of a sum. False when memory is short.
  [[nodiscard]] bool keep_last(Rows rows, uint32_t dim) noexcept;

  size_t size() const noexcept { return size_; }
  const uint64_t* keys() const noexcept { return keys_.data(); }
  // Not yet divided, and -0.0 may stand for +0.0.
  const float* const* sums() const noexcept { return sums_.data(); }
  // The merged gradients as one array, for a store that wants them so.
  void write_means(uint32_t divisor, float* out) const noexcept;
  // After kOverflow: a key whose sum is not finite.
  uint64_t overflowed_key() const noexcept;

 private:
  bool find_repeats(std::span<const Rows> chunks, uint32_t dim) noexcept;

  const uint64_t salt_ = fresh_salt();
  uint32_t dim_ = 0;
  size_t size_ = 0;
  size_t repeat_count_ = 0;
  Array<uint32_t> slots_;  // Open addressing: 0, or one more than a position in keys_.
  Array<uint64_t> keys_;
  Array<const float*> sums_;
  Array<Repeat> repeats_;
  Array<float> scratch_;
};

}  // namespace stepwire
