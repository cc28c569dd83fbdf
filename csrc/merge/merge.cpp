#include "merge/merge.hpp"

#include "base/float_mode.hpp"
#include "merge/distinct.hpp"

namespace stepwire {
namespace {

bool any_is_shared(std::span<const Rows> chunks) noexcept {
  return std::ranges::any_of(chunks, &Rows::is_shared);
}

}  // namespace

size_t count_rows(std::span<const Rows> chunks) noexcept {
  size_t rows = 0;
  for (const Rows& chunk : chunks) rows += chunk.count;
  return rows;
}

MergeResult Merge::run(std::span<const Rows> chunks, uint32_t dim) noexcept {
  const Place end{1, count_rows(chunks), private_floats(chunks, dim)};
  return begin(end) ? add(chunks, dim, {}, this) : MergeResult::kNoMemory;
}

size_t Merge::private_floats(std::span<const Rows> chunks, uint32_t dim) noexcept {
  return any_is_shared(chunks) ? count_rows(chunks) / 2 * dim : 0;
}

bool Merge::begin(Place end) noexcept {
  salt_ = mix64(salt_ + kGolden64);
  const size_t rows = end.first_row;
  return rows < UINT32_MAX && all_keys_.reserve(rows) && all_sums_.reserve(rows) &&
         all_origins_.reserve(rows) && keys_of_rows_.reserve(rows) && grads_.reserve(rows) &&
         positions_.reserve(rows) && firsts_.reserve(rows) && repeats_.reserve(rows) &&
         search_.reserve(search_words(rows + end.table * kGroupsMax)) &&
         private_sums_.reserve(end.first_float);
}

void Merge::point_at(Place place, uint32_t dim, Merged* result) noexcept {
  *result = Merged();
  result->keys_ = &all_keys_[place.first_row];
  result->sums_ = &all_sums_[place.first_row];
  result->origins_ = all_origins_.data() + place.first_row;
  result->means_ = &all_means_;
  result->dim_ = dim;
}

Merge::Group Merge::group_at(Place place, size_t number, size_t start, size_t count,
                             const Merged& result) noexcept {
  const size_t first = place.first_row + start;
  // A key that repeats has two rows or more, so half as many sums as rows are enough.
  float* const sums = &private_sums_[place.first_float + start / 2 * result.dim_];
  return {first, count,
          &search_[search_words(first + place.table * kGroupsMax + number) - search_words(0)],
          result.is_shared_ ? sums : nullptr};
}

MergeResult Merge::add(std::span<const Rows> chunks, uint32_t dim, Place place, Merged* result,
                       ThreadPool* threads) noexcept {
  point_at(place, dim, result);
  result->chunks_ = chunks;
  result->is_shared_ = any_is_shared(chunks);
  if (const size_t rows = count_rows(chunks);
      rows >= kGroupedRowsMin && threads && threads->can_share()) {
    add_in_groups(place, result, threads);
  } else {
    Group all = group_at(place, 0, 0, rows, *result);
    uint64_t* const keys = &keys_of_rows_[all.first];
    float** const grads = &grads_[all.first];
    for (size_t row = 0; const Rows chunk : chunks) {
      std::copy_n(chunk.keys, chunk.count, keys + row);
      for (size_t i = 0; i < chunk.count; ++i) grads[row++] = chunk.grads + i * dim;
    }
    sum_repeats(&all, *result);
    for (size_t n = 0; n < all.unique; ++n) {
      const uint32_t at = result->origins_[n] = all.room[n];
      result->keys_[n] = keys[at];
      result->sums_[n] = grads[at];
    }
    result->size_ = all.unique;
    result->peak_ = all.peak;
  }
  // Every term was finite, so only the keys with several can overflow.
  const bool overflows = result->peak_ >= kInfinite;
  for (const Rows& chunk : chunks) result->peak_ = std::max(result->peak_, chunk.peak);
  return overflows ? MergeResult::kOverflow : MergeResult::kMerged;
}

// Each thread reads all the keys, and picks its group's rows in order, so that sums keep their
// bits. Sorting the rows once was slower: its cache lines went back and forth between the cores.
void Merge::add_in_groups(Place place, Merged* result, ThreadPool* threads) noexcept {
  const uint64_t count = std::min(threads->size(), kGroupsMax);
  const uint64_t factor = mix64(~salt_) | 1;
  // The end of the last range wraps round to 0, so every hash is in exactly one.
  const auto first_hash = [count](uint64_t number) { return (number << 32) / count << 32; };
  std::atomic<size_t> taken_rows{0}, unique{0};
  Magnitude peaks[kGroupsMax] = {};
  const auto merge_group = [&](size_t number) {
    // A group is a range of hashes, which takes one multiplication to test.
    const uint64_t first = first_hash(number), width = first_hash(number + 1) - first;
    const auto is_member = [=](uint64_t key) { return key * factor - first < width; };
    size_t rows = 0;
    for (const Rows chunk : result->chunks_) {
#pragma GCC unroll 4
      for (size_t i = 0; i < chunk.count; ++i) rows += is_member(chunk.keys[i]);
    }
    // The upper half counts the groups before this one, each of which has some spare room.
    const uint64_t before = taken_rows.fetch_add(uint64_t{1} << 32 | rows);
    Group group = group_at(place, before >> 32, before & UINT32_MAX, rows, *result);
    uint64_t* const keys = &keys_of_rows_[group.first];
    float** const grads = &grads_[group.first];
    uint32_t* const positions = &positions_[group.first];
    for (size_t start = 0, row = 0, dim = result->dim_; const Rows chunk : result->chunks_) {
      // The search has no use for its room yet, which has a spare word for the last write here.
      uint32_t* const picked = group.room;
      size_t size = 0;
#pragma GCC unroll 4
      for (size_t i = 0; i < chunk.count; ++i) {
        picked[size] = i;
        size += is_member(chunk.keys[i]);
      }
      for (size_t n = 0; n < size; ++n, ++row) {
        keys[row] = chunk.keys[picked[n]];
        grads[row] = chunk.grads + picked[n] * dim;
        positions[row] = start + picked[n];
      }
      start += chunk.count;
    }
    group.positions = positions;
    sum_repeats(&group, *result);
    peaks[number] = group.peak;
    for (size_t n = 0, at = unique.fetch_add(group.unique); n < group.unique; ++n, ++at) {
      result->keys_[at] = keys[group.room[n]];
      result->sums_[at] = grads[group.room[n]];
      result->origins_[at] = positions[group.room[n]];
    }
  };
  threads->for_pieces(count, 1, [&](size_t number, size_t) { merge_group(number); });
  result->size_ = unique;
  result->peak_ = std::ranges::max(peaks);
}

// Leaves each key's first row pointing at its sum.
void Merge::sum_repeats(Group* group, const Merged& result) noexcept {
  const size_t count = group->count, dim = result.dim_;
  float** const grads = &grads_[group->first];
  uint32_t* const firsts = &firsts_[group->first];
  find_firsts(&keys_of_rows_[group->first], count, salt_, firsts, group->room);
  uint32_t *const unique_rows = group->room, *const repeated_rows = group->room + count;
  size_t unique = 0;
  for (size_t row = 0; row < count; ++row) {
    // Whether a key repeats cannot be predicted, so each row is written as both, and kept as one.
    unique_rows[unique] = repeated_rows[row - unique] = row;
    unique += firsts[row] == row;
  }
  group->unique = unique;
  if (unique < count && result.chunks_.front().rank != result.chunks_.back().rank)
    order_by_rank(*group, result.chunks_);
  Repeat* const repeats = &repeats_[group->first];
  const uintptr_t own = reinterpret_cast<uintptr_t>(group->private_sums);
  for (size_t n = 0, taken = 0; n < count - unique; ++n) {
    const uint32_t row = repeated_rows[n];
    float *const so_far = grads[firsts[row]], *sum = so_far;
    if (own) {
      // A rank's own sum has room already, and taking that over keeps to one for two rows.
      const auto is_own = [=](float* at) { return reinterpret_cast<uintptr_t>(at) - own < taken; };
      sum = is_own(so_far) ? so_far : grads[row];
      const bool needs_room = !is_own(sum);
      grads[firsts[row]] = sum = needs_room ? reinterpret_cast<float*>(own + taken) : sum;
      taken += needs_room * dim * sizeof(float);
    }
    repeats[n] = {sum, so_far, grads[row]};
  }
  const StandardFloats standard;
  group->peak = kernels().add_repeats(repeats, count - unique, dim);
}

// Has each repeated row added to its own rank's first row of the key. Those first rows then come
// last, and are added to the key's very first.
void Merge::order_by_rank(const Group& group, std::span<const Rows> chunks) noexcept {
  const auto position = [&](uint32_t row) { return group.positions ? group.positions[row] : row; };
  uint32_t* const firsts = &firsts_[group.first];
  uint32_t *const repeated = group.room + group.count, *const heads = repeated + group.count;
  const Rows* chunk = chunks.data();
  size_t chunk_end = chunk->count, rank_start = 0, terms = 0, head_count = 0;
  for (const uint32_t row : std::span(repeated, group.count - group.unique)) {
    for (; position(row) >= chunk_end; chunk_end += (++chunk)->count) {
      if (chunk[1].rank != chunk->rank) rank_start = chunk_end;
    }
    // The entry of the key's very first row is free, and keeps the latest rank's first.
    const uint32_t first = firsts[row], head = firsts[first];
    const bool is_head = position(head) < rank_start;
    firsts[first] = is_head ? row : head;
    firsts[row] = is_head ? first : head;
    repeated[terms] = heads[head_count] = row;
    terms += !is_head;
    head_count += is_head;
  }
  std::copy_n(heads, head_count, repeated + terms);
}

bool Merge::keep_last(const uint64_t* keys, const float* rows, size_t count,
                      uint32_t dim) noexcept {
  if (count >= UINT32_MAX || !all_keys_.reserve(count) || !all_sums_.reserve(count) ||
      !firsts_.reserve(count) || !search_.reserve(search_words(count))) {
    return false;
  }
  point_at({}, dim, this);
  std::copy_n(keys, count, keys_);
  find_firsts(keys_, count, salt_ = mix64(salt_ + kGolden64), firsts_.data(), search_.data());
  for (size_t row = 0; row < count; ++row) sums_[firsts_[row]] = rows + row * dim;
  peak_ = kInfinite;
  for (size_t row = 0; row < count; ++row) {
    if (firsts_[row] != row) continue;
    keys_[size_] = keys_[row];
    sums_[size_++] = sums_[row];
  }
  return true;
}

void Merged::make_private(float* room, ThreadPool* threads) noexcept {
  threads->parallel_for(size_, 1 + 16384 / dim_, [&](size_t begin, size_t end) {
    kernels().copy_bounded(sums_from(begin), end - begin, dim_, room + begin * dim_);
    for (size_t n = begin; n < end; ++n) sums_[n] = room + n * dim_;
  });
  is_shared_ = false;
}

void Merged::write_means(uint32_t divisor, float* out) const noexcept {
  const StandardFloats standard;
  kernels().write_means(sums_, size_, dim_, divisor, out);
}

const float* Merged::means(uint32_t divisor) const noexcept {
  if (!means_->reserve(size_ * dim_)) return nullptr;
  write_means(divisor, means_->data());
  return means_->data();
}

uint64_t Merged::overflowed_key() const noexcept {
  size_t at = 0;
  while (at + 1 < size_ && kernels().first_not_finite(sums_[at], dim_) == dim_) ++at;
  return keys_[at];
}

}  // namespace stepwire
