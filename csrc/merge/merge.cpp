#include "merge/merge.hpp"

#include <bit>

#include "base/float_mode.hpp"

namespace stepwire {
namespace {

int slot_bits(size_t rows) noexcept { return std::bit_width(rows | 1); }

}  // namespace

MergeResult Merge::run(std::span<const Rows> chunks, uint32_t dim) noexcept {
  size_t rows = 0;
  for (const Rows& chunk : chunks) rows += chunk.count;
  if (!reserve(rows) || !grads_.reserve(rows) || !repeats_.reserve(rows) ||
      !origins_.reserve(rows)) {
    return MergeResult::kNoMemory;
  }
  uint64_t* const keys = keys_.data();
  float** const grads = grads_.data();
  for (size_t row = 0; const Rows chunk : chunks) {
    std::copy_n(chunk.keys, chunk.count, keys + row);
    for (size_t i = 0; i < chunk.count; ++i) grads[row++] = chunk.grads + i * dim;
  }
  find_firsts(rows);

  const uint32_t* const firsts = firsts_.data();
  const float** const sums = sums_.data();
  Repeat* const repeats = repeats_.data();
  uint32_t* const origins = origins_.data();
  size_t unique = 0;
  for (size_t row = 0; row < rows; ++row) {
    // Whether a key repeats cannot be predicted, so each row is written as both, and kept as one.
    keys[unique] = keys[row];
    sums[unique] = grads[row];
    origins[unique] = row;
    repeats[row - unique] = {grads[firsts[row]], grads[row]};
    unique += firsts[row] == row;
  }
  dim_ = dim;
  size_ = unique;
  chunks_ = chunks;
  const StandardFloats standard;
  // Every term was finite, so only the keys with several can overflow.
  const bool finite = kernels().add_repeats(repeats, rows - unique, dim);
  return finite ? MergeResult::kMerged : MergeResult::kOverflow;
}

bool Merge::keep_last(const uint64_t* keys, const float* rows, size_t count,
                      uint32_t dim) noexcept {
  if (!reserve(count)) return false;
  std::copy_n(keys, count, keys_.data());
  find_firsts(count);
  for (size_t row = 0; row < count; ++row) sums_[firsts_[row]] = rows + row * dim;
  dim_ = dim;
  size_ = 0;
  for (size_t row = 0; row < count; ++row) {
    if (firsts_[row] != row) continue;
    keys_[size_] = keys_[row];
    sums_[size_++] = sums_[row];
  }
  return true;
}

bool Merge::reserve(size_t rows) noexcept {
  return rows < UINT32_MAX && keys_.reserve(rows) && sums_.reserve(rows) && firsts_.reserve(rows) &&
         slots_.reserve(size_t{1} << slot_bits(rows)) && unsettled_.reserve(rows);
}

// The rows write their numbers into a hash table, last row first, so each slot ends with the first
// row that leads to it. That settles every row with the same key as that one. The others go round
// again with another hash. It takes no branch that depends on a key.
void Merge::find_firsts(size_t rows) noexcept {
  const uint64_t* const keys = keys_.data();
  uint32_t* const firsts = firsts_.data();
  uint32_t* const slots = slots_.data();
  uint32_t* const unsettled = unsettled_.data();
  const auto settle = [&](size_t count, auto row_at) {
    const uint64_t factor = mix64(salt_ += kGolden64) | 1;
    const int shift = 64 - slot_bits(count);
    for (size_t i = count; i--;) slots[keys[row_at(i)] * factor >> shift] = row_at(i);
    for (size_t i = 0; i < count; ++i) firsts[row_at(i)] = slots[keys[row_at(i)] * factor >> shift];
    size_t left = 0;
    for (size_t i = 0; i < count; ++i) {
      const size_t row = row_at(i);
      unsettled[left] = row;
      left += keys[firsts[row]] != keys[row];
    }
    return left;
  };
  // Not for the zeros: in order is the quickest way to bring the table into the cache.
  std::memset(slots, 0, sizeof(uint32_t) << slot_bits(rows));
  size_t left = settle(rows, [](size_t i) { return i; });
  while (left) left = settle(left, [unsettled](size_t i) { return unsettled[i]; });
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
