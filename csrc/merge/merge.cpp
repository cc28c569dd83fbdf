#include "merge/merge.hpp"

#include <bit>

#include "base/float_mode.hpp"

namespace stepwire {

MergeResult Merge::run(std::span<const Rows> chunks, uint32_t dim) noexcept {
  if (!find_repeats(chunks, dim) || !scratch_.reserve(std::min(repeat_count_, size_) * dim)) {
    return MergeResult::kNoMemory;
  }
  const StandardFloats standard;
  const size_t floats =
      kernels().add_repeats(repeats_.data(), repeat_count_, dim, sums_.data(), scratch_.data());
  // Every term was finite, so only the keys with several can have overflowed.
  const bool finite = kernels().first_not_finite(scratch_.data(), floats) == floats;
  return finite ? MergeResult::kMerged : MergeResult::kOverflow;
}

bool Merge::keep_last(Rows rows, uint32_t dim) noexcept {
  if (!find_repeats({&rows, 1}, dim)) return false;
  for (size_t i = 0; i < repeat_count_; ++i) sums_[repeats_[i].key] = repeats_[i].term;
  return true;
}

bool Merge::find_repeats(std::span<const Rows> chunks, uint32_t dim) noexcept {
  constexpr size_t kAhead = 16;
  size_t rows = 0;
  for (const Rows& chunk : chunks) rows += chunk.count;
  const size_t slot_count = std::bit_ceil(2 * rows + 2);
  if (rows >= UINT32_MAX || !slots_.reserve(slot_count) || !keys_.reserve(rows) ||
      !sums_.reserve(rows) || !repeats_.reserve(rows)) {
    return false;
  }
  uint32_t* const slots = slots_.data();
  uint64_t* const keys = keys_.data();
  const float** const sums = sums_.data();
  Repeat* const repeats = repeats_.data();
  const size_t mask = slot_count - 1;
  const auto home = [mask, salt = salt_](uint64_t key) { return mix64(key ^ salt) & mask; };
  std::memset(slots, 0, slot_count * sizeof(uint32_t));

  size_t unique = 0, repeated = 0;
  for (const Rows chunk : chunks) {
    for (size_t i = 0; i < chunk.count; ++i) {
      if (i + kAhead < chunk.count) __builtin_prefetch(slots + home(chunk.keys[i + kAhead]));
      const uint64_t key = chunk.keys[i];
      size_t at = home(key);
      while (slots[at] && keys[slots[at] - 1] != key) at = (at + 1) & mask;
      if (slots[at]) {
        repeats[repeated++] = {chunk.grads + i * dim, slots[at] - size_t{1}};
      } else {
        keys[unique] = key;
        sums[unique] = chunk.grads + i * dim;
        slots[at] = ++unique;
      }
    }
  }
  dim_ = dim;
  size_ = unique;
  repeat_count_ = repeated;
  return true;
}

void Merge::write_means(uint32_t divisor, float* out) const noexcept {
  const StandardFloats standard;
  kernels().write_means(sums_.data(), size_, dim_, divisor, out);
}

uint64_t Merge::overflowed_key() const noexcept {
  size_t at = 0;
  while (at + 1 < size_ && kernels().first_not_finite(sums_[at], dim_) == dim_) ++at;
  return keys_[at];
}

}  // namespace stepwire
