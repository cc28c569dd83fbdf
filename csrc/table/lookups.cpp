#include "table/lookups.hpp"

namespace stepwire {

void Lookups::remember(Chain* chain, const uint64_t* keys, const Entries::Id* ids, size_t count,
                       bool is_pull) noexcept {
  if (count > kKeysMax) return;
  if (!has_room(count, 1)) forget_all();
  const size_t start = size(), end = start + count;
  if (!keys_.reserve(end, start) || !ids_.reserve(end, start) ||
      !pulls_.reserve(pull_count_ + 1, pull_count_)) {
    return;
  }
  std::copy_n(keys, count, &keys_[start]);
  std::copy_n(ids, count, &ids_[start]);
  const bool is_first = chain->generation != generation_;
  if (is_first) ++chains_;
  pulls_[pull_count_] = {{start, end}, is_first ? kNone : chain->last};
  *chain = {generation_, pull_count_++, is_pull || has_pulls(*chain)};
}

bool Lookups::recall(Chain chain, std::span<const Rows> chunks, Entries::Id* ids) const noexcept {
  if (chain.generation != generation_) return false;
  Range next{};  // What follows the chunk before, where this one most likely is.
  bool any = false;
  for (const Rows& chunk : chunks) {
    if (!chunk.count) continue;
    if (!starts_with(next, chunk)) next = find(chain, chunk);
    if (next.start == next.end) {
      ids = std::fill_n(ids, chunk.count, kUnknown);
      continue;
    }
    ids = std::copy_n(&ids_[next.start], chunk.count, ids);
    next.start += chunk.count;
    any = true;
  }
  return any;
}

void Lookups::forget(Chain* chain) noexcept {
  if (std::exchange(chain->generation, 0) == generation_ && !--chains_) forget_all();
}

void Lookups::forget_all() noexcept {
  pull_count_ = chains_ = 0;
  ++generation_;
}

bool Lookups::starts_with(Range range, const Rows& chunk) const noexcept {
  return range.start + chunk.count <= range.end && keys_[range.start] == chunk.keys[0] &&
         std::equal(chunk.keys, chunk.keys + chunk.count, &keys_[range.start]);
}

Lookups::Range Lookups::find(Chain chain, const Rows& chunk) const noexcept {
  Range run{};
  // A long pull is remembered in several pieces, so a table's adjacent ones are taken together.
  for (size_t n = chain.last; n != kNone; n = pulls_[n].earlier) {
    const Range range = pulls_[n].range;
    run = {range.start, range.end == run.start ? run.end : range.end};
    if (starts_with(run, chunk)) return run;
  }
  return {};
}

}  // namespace stepwire
