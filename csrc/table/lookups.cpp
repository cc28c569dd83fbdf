#include "table/lookups.hpp"

namespace stepwire {

void Lookups::remember(const uint64_t* keys, const Entries::Id* ids, size_t count) noexcept {
  const size_t grown = size_ + count;
  if (count < kPullKeysMin || grown > kKeysMax) return;
  if (!keys_.reserve(grown, size_) || !ids_.reserve(grown, size_) ||
      !pull_starts_.reserve(pull_count_ + 1, pull_count_)) {
    return;
  }
  std::copy_n(keys, count, &keys_[size_]);
  std::copy_n(ids, count, &ids_[size_]);
  pull_starts_[pull_count_++] = size_;
  size_ = grown;
}

const Entries::Id* Lookups::recall(std::span<const Rows> chunks) noexcept {
  size_t rows = 0;
  for (const Rows& chunk : chunks) rows += chunk.count;
  if (!size_ || !recalled_.reserve(rows)) return nullptr;
  Entries::Id* out = recalled_.data();
  size_t next = size_;
  bool any = false;
  for (const Rows& chunk : chunks) {
    if (const size_t at = match(chunk, next); at < size_) {
      out = std::copy_n(&ids_[at], chunk.count, out);
      next = at + chunk.count;
      any = true;
    } else {
      out = std::fill_n(out, chunk.count, Entries::kAbsent);
    }
  }
  return any ? recalled_.data() : nullptr;
}

size_t Lookups::match(const Rows& chunk, size_t guess) const noexcept {
  const auto is_at = [&](size_t at) {
    return at + chunk.count <= size_ && keys_[at] == chunk.keys[0] &&
           std::equal(chunk.keys, chunk.keys + chunk.count, &keys_[at]);
  };
  if (!chunk.count) return size_;
  if (is_at(guess)) return guess;
  for (const size_t start : std::span(pull_starts_.data(), pull_count_)) {
    if (is_at(start)) return start;
  }
  return size_;
}

}  // namespace stepwire
