#include "coordinator/core/collector.hpp"

#include <new>

namespace stepwire {

Status ChunkCollector::add(const Header& header, Chunk* chunk,
                           std::span<Member* const> tables) noexcept {
  const uint32_t chunks = announced(header.rank);
  if (chunks && chunks != header.chunks) return STEPWIRE_CHUNK_COUNT_CHANGED;
  if (const auto found = chunks_.find(id(header.rank, header.chunk)); found != chunks_.end()) {
    Buffer *const earlier = found->second.payload, *const later = chunk->payload;
    const bool is_same =
        earlier->size == later->size && !std::memcmp(earlier->bytes(), later->bytes(), later->size);
    return is_same ? STEPWIRE_OK : STEPWIRE_CONFLICTING_RETRY;
  }
  BufferedChunk held = describe(header, *chunk);
  if (const Status status = measure(&held, header.dim, tables)) return status;
  held.tables = tables;
  if (!keep(header, held)) return STEPWIRE_OUT_OF_MEMORY;
  chunk->payload = nullptr;
  return STEPWIRE_OK;
}

Status ChunkCollector::check(const Header& header, const Chunk& chunk,
                             std::span<Member* const> tables) noexcept {
  BufferedChunk held = describe(header, chunk);
  return measure(&held, header.dim, tables);
}

ChunkCollector::BufferedChunk ChunkCollector::describe(const Header& header,
                                                       const Chunk& chunk) noexcept {
  if (chunk.directory) {
    auto area = chunk.directory->places ? chunk.area->shared_from_this() : nullptr;
    return {chunk.payload, *chunk.directory, {}, 0, header.rank, 0, std::move(area)};
  }
  const Directory directory{nullptr,
                            1,
                            header.rows,
                            keys_of(chunk.payload->bytes()),
                            size_t{header.rows} * header.dim * sizeof(float),
                            nullptr};
  return {chunk.payload, directory, {0, header.rows, header.learning_rate}, 0, header.rank, 0};
}

// `dim` is that of the first table.
Status ChunkCollector::measure(BufferedChunk* held, uint32_t dim,
                               std::span<Member* const> tables) noexcept {
  const size_t count = held->directory.bytes_after_keys / sizeof(float);
  held->peak = kernels().peak(held->grads(), count);
  held->cost = held->payload->capacity + kOverheadBytes;
  if (held->area) {
    // Gradients that can still change are not worth reading now. Their sender has checked them.
    const uint64_t peak = held->directory.places[held->directory.count];
    held->peak = std::min<uint64_t>(peak, kInfinite - 1);
    size_t bytes = 0;
    for (const Section& section : held->sections())
      bytes += size_t{section.rows} * tables[section.table]->dim * sizeof(float);
    held->cost += bytes;
    workspace_->threads->profile.bytes_in_place += bytes;
  }
  if (held->peak < kInfinite)
    return bytes_ + held->cost <= workspace_->held_bytes_max ? STEPWIRE_OK
                                                             : STEPWIRE_LIMIT_EXCEEDED;
  size_t at = kernels().first_not_finite(held->grads(), count);
  const uint64_t* keys = held->directory.keys;
  for (const Section& section : held->sections()) {
    const size_t floats = section.table ? tables[section.table]->dim : dim;
    if (at < section.rows * floats) {
      refused_key_ = keys[at / floats];
      refused_table_ = tables.size() > 1 ? tables[section.table] : nullptr;
      break;
    }
    at -= section.rows * floats;
    keys += section.rows;
  }
  return STEPWIRE_NOT_FINITE;
}

bool ChunkCollector::take_early(Workspace* workspace, EarlyChunk* chunk) noexcept {
  BufferedChunk* const held = static_cast<BufferedChunk*>(workspace->early_chunks.first());
  if (!held) return false;
  held->in_early_chunks.leave();
  *chunk = {held->tables, held->sections(), held->directory.keys};
  return true;
}

// Clearing goes rank by rank, because a map's own clear() takes as long as the largest step there
// ever was.
void ChunkCollector::clear() noexcept {
  while (!ranks_.empty()) drop(ranks_.begin()->first);
  if (chunks_.bucket_count() <= kKeptChunksMax) return;
  chunks_ = decltype(chunks_)(&nodes_);
  ranks_ = decltype(ranks_)(&nodes_);
  nodes_.release();
  ordered_.release();
  dealt_.release();
}

void ChunkCollector::drop(uint32_t rank) noexcept {
  const auto found = ranks_.find(rank);
  if (found == ranks_.end()) return;
  if (is_complete(rank)) --complete_ranks_;
  for (Rank& left = found->second; left.held; --left.held) {
    const auto chunk = chunks_.find(id(rank, left.latest));
    left.latest = chunk->second.earlier;
    chunk->second.in_early_chunks.leave();
    bytes_ -= chunk->second.cost;
    workspace_->pool.give(chunk->second.payload);
    chunks_.erase(chunk);
  }
  ranks_.erase(found);
}

bool ChunkCollector::keep(const Header& header, BufferedChunk held) noexcept {
  try {
    Rank& progress = ranks_[header.rank];
    held.earlier = progress.latest;
    BufferedChunk& kept = chunks_.emplace(id(header.rank, header.chunk), held).first->second;
    kept.in_early_chunks.init(&kept);
    workspace_->early_chunks.append(&kept.in_early_chunks);
    progress = {header.chunks, progress.held + 1, header.chunk};
    if (progress.held == header.chunks) ++complete_ranks_;
    bytes_ += held.cost;
    return true;
  } catch (const std::bad_alloc&) {
    return false;
  }
}

uint32_t ChunkCollector::announced(uint32_t rank) const noexcept {
  const auto found = ranks_.find(rank);
  return found == ranks_.end() ? 0 : found->second.announced;
}

bool ChunkCollector::is_complete(uint32_t rank) const noexcept {
  const auto found = ranks_.find(rank);
  return found != ranks_.end() && found->second.held &&
         found->second.held == found->second.announced;
}

Status ChunkCollector::deal(uint32_t first, uint32_t end, std::span<TableStep> tables,
                            std::string* cause) noexcept {
  if (!ordered_.reserve(chunks_.size())) return STEPWIRE_OUT_OF_MEMORY;
  size_t count = 0, sections = 0;
  for (uint32_t rank = first; rank < end; ++rank) {
    const uint32_t chunks = is_complete(rank) ? announced(rank) : 0;
    for (uint32_t chunk = 0; chunk < chunks; ++chunk) {
      const BufferedChunk* const held = ordered_[count++] = &chunks_.find(id(rank, chunk))->second;
      sections += held->directory.count;
    }
  }
  if (!dealt_.reserve(sections)) return STEPWIRE_OUT_OF_MEMORY;
  const std::span<const BufferedChunk* const> ordered(ordered_.data(), count);

  // The first pass counts each table's sections in the size of its span.
  for (const BufferedChunk* held : ordered) {
    for (const Section& section : held->sections()) {
      TableStep& step = tables[section.table];
      if (step.chunks.empty()) {
        step.is_skipped = false;
        step.learning_rate = section.learning_rate;
        step.first_rank = held->rank;
      } else if (section.learning_rate != step.learning_rate) {
        *cause =
            concat({"rank ", held->rank, " sent learning_rate ", section.learning_rate,
                    " where the session has ", step.learning_rate, " from rank ", step.first_rank,
                    " for table ", in_quotes(step.table->name), "; the ranks must agree"});
        return STEPWIRE_CONFIG_MISMATCH;
      }
      step.chunks = {dealt_.data(), step.chunks.size() + 1};
    }
  }
  Rows* next = dealt_.data();
  for (TableStep& step : tables) {
    next += std::exchange(step.chunks, {next, size_t{0}}).size();
  }
  for (const BufferedChunk* held : ordered) {
    const uint64_t* keys = held->directory.keys;
    const uint64_t* place = held->directory.places;
    float* grads = held->grads();
    for (const Section& section : held->sections()) {
      if (place) grads = reinterpret_cast<float*>(held->area->at(*place++, 0));
      TableStep& step = tables[section.table];
      step.chunks = {step.chunks.data(), step.chunks.size() + 1};
      // A raw session sums all its terms in one run, as RecStore does.
      const uint32_t run = held->directory.sections ? held->rank : 0;
      step.chunks.back() = {keys, grads, section.rows, held->peak, place != nullptr, run};
      step.rows += section.rows;
      keys += section.rows;
      grads += size_t{section.rows} * step.table->dim;
    }
  }
  return STEPWIRE_OK;
}

}  // namespace stepwire
