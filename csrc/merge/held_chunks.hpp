#pragma once

#include <memory_resource>
#include <unordered_map>

#include "base/buffer_pool.hpp"
#include "merge/merge.hpp"

namespace stepwire {

// The chunks of the step in flight. Each costs constant work, and memory follows the chunks that
// have come, not the number that a header announces.
class HeldChunks {
 public:
  HeldChunks() = default;
  HeldChunks(const HeldChunks&) = delete;
  ~HeldChunks() { clear(); }

  // Drops everything. Buffers go back to `pool`, which must outlive this object.
  void reset(BufferPool* pool) noexcept;
  void clear() noexcept;
  void drop(uint32_t rank) noexcept;

  // Takes `payload` over, unless memory is short. `rows` points into it.
  [[nodiscard]] bool keep(uint32_t rank, uint32_t chunk, uint32_t chunks, Buffer* payload,
                          Rows rows) noexcept;
  Buffer* find(uint32_t rank, uint32_t chunk) const noexcept;

  // The chunk count that this rank gave, or 0.
  uint32_t announced(uint32_t rank) const noexcept;
  bool is_complete(uint32_t rank) const noexcept;
  uint32_t complete_ranks() const noexcept { return complete_ranks_; }
  bool empty() const noexcept { return chunks_.empty(); }
  size_t bytes() const noexcept { return bytes_; }
  // What keeping `payload` would add to bytes().
  static size_t cost(const Buffer* payload) noexcept { return payload->capacity + kOverheadBytes; }

  // Merges the complete ranks from `first` to before `end`, by rank, chunk and row.
  MergeResult merge_into(Merge* merge, uint32_t first, uint32_t end, uint32_t dim) noexcept;

 private:
  static constexpr size_t kOverheadBytes = 192;

  struct Chunk {
    Buffer* payload;
    Rows rows;
    uint32_t earlier;  // The chunk of this rank that came before this one.
  };
  struct Rank {
    uint32_t announced, held, latest;
  };

  static uint64_t id(uint32_t rank, uint32_t chunk) noexcept {
    return uint64_t{rank} << 32 | chunk;
  }

  BufferPool* pool_ = nullptr;
  std::pmr::unsynchronized_pool_resource nodes_;
  std::pmr::unordered_map<uint64_t, Chunk> chunks_{&nodes_};
  std::pmr::unordered_map<uint32_t, Rank> ranks_{&nodes_};
  Array<Rows> ordered_;
  uint32_t complete_ranks_ = 0;
  size_t bytes_ = 0;
};

}  // namespace stepwire
