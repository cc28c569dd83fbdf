#include "merge/held_chunks.hpp"

#include <new>

namespace stepwire {

void HeldChunks::reset(BufferPool* pool) noexcept {
  clear();
  pool_ = pool;
}

// Rank by rank, because a map's own clear() takes as long as the largest step there ever was.
void HeldChunks::clear() noexcept {
  while (!ranks_.empty()) drop(ranks_.begin()->first);
}

void HeldChunks::drop(uint32_t rank) noexcept {
  const auto found = ranks_.find(rank);
  if (found == ranks_.end()) return;
  complete_ranks_ -= is_complete(rank);
  for (Rank& left = found->second; left.held; --left.held) {
    const auto chunk = chunks_.find(id(rank, left.latest));
    left.latest = chunk->second.earlier;
    bytes_ -= cost(chunk->second.payload);
    pool_->give(chunk->second.payload);
    chunks_.erase(chunk);
  }
  ranks_.erase(found);
}

bool HeldChunks::keep(uint32_t rank, uint32_t chunk, uint32_t chunks, Buffer* payload,
                      Rows rows) noexcept {
  try {
    Rank& progress = ranks_[rank];
    chunks_.emplace(id(rank, chunk), Chunk{payload, rows, progress.latest});
    progress = {chunks, progress.held + 1, chunk};
    complete_ranks_ += progress.held == chunks;
    bytes_ += cost(payload);
    return true;
  } catch (const std::bad_alloc&) {
    return false;
  }
}

Buffer* HeldChunks::find(uint32_t rank, uint32_t chunk) const noexcept {
  const auto found = chunks_.find(id(rank, chunk));
  return found == chunks_.end() ? nullptr : found->second.payload;
}

uint32_t HeldChunks::announced(uint32_t rank) const noexcept {
  const auto found = ranks_.find(rank);
  return found == ranks_.end() ? 0 : found->second.announced;
}

bool HeldChunks::is_complete(uint32_t rank) const noexcept {
  const auto found = ranks_.find(rank);
  return found != ranks_.end() && found->second.held &&
         found->second.held == found->second.announced;
}

MergeResult HeldChunks::merge_into(Merge* merge, uint32_t first, uint32_t end,
                                   uint32_t dim) noexcept {
  if (!ordered_.reserve(chunks_.size())) return MergeResult::kNoMemory;
  size_t count = 0;
  for (uint32_t rank = first; rank < end; ++rank) {
    const uint32_t chunks = is_complete(rank) ? announced(rank) : 0;
    for (uint32_t chunk = 0; chunk < chunks; ++chunk) {
      ordered_[count++] = chunks_.find(id(rank, chunk))->second.rows;
    }
  }
  return merge->run({ordered_.data(), count}, dim);
}

}  // namespace stepwire
