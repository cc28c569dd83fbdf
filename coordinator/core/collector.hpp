#pragma once

#include <memory_resource>
#include <unordered_map>

#include "api/error.hpp"
#include "coordinator/core/member.hpp"
#include "coordinator/core/workspace.hpp"
#include "ring/area.hpp"
#include "wire/codec.hpp"

namespace stepwire {

// A chunk of a step, as it was received.
struct Chunk {
  Buffer* payload;  // Whoever keeps the chunk sets this to null.
  // The directory lies in the payload, and fits the session's tables. A raw payload has none.
  const Directory* directory = nullptr;
  PeerArea* area = nullptr;  // The directory's places are in this area of the sender's.
};

// What a host needs to look a held chunk's keys up before its step is complete.
struct EarlyChunk {
  std::span<Member* const> tables;
  std::span<const Section> sections;
  const uint64_t* keys;
};

// Collects the chunks of the step in flight. Each costs constant work, and memory follows the
// chunks that have come, not the number that a header announces.
class ChunkCollector {
 public:
  // The workspace must outlive the collector.
  explicit ChunkCollector(Workspace* workspace) noexcept : workspace_(workspace) {}
  ChunkCollector(const ChunkCollector&) = delete;
  ~ChunkCollector() { clear(); }

  // Keeps a chunk, unless it is a repeat or is refused.
  Status add(const Header& header, Chunk* chunk, std::span<Member* const> tables) noexcept;
  // Judges a chunk's gradients and size as add() would, without keeping it.
  Status check(const Header& header, const Chunk& chunk, std::span<Member* const> tables) noexcept;
  // After STEPWIRE_NOT_FINITE, this key of this table had the gradient that was at fault.
  uint64_t refused_key() const noexcept { return refused_key_; }
  const Member* refused_table() const noexcept { return refused_table_; }

  // Gives the oldest held chunk, of any of the workspace's collectors, that it has not given yet.
  static bool take_early(Workspace* workspace, EarlyChunk* chunk) noexcept;

  void clear() noexcept;
  void drop(uint32_t rank) noexcept;

  // The chunk count that this rank gave, or 0.
  uint32_t announced(uint32_t rank) const noexcept;
  bool is_complete(uint32_t rank) const noexcept;
  uint32_t complete_ranks() const noexcept { return complete_ranks_; }
  bool empty() const noexcept { return chunks_.empty(); }

  // Gives each of the session's tables its learning rate and its rows, by rank, chunk and row, from
  // the complete ranks from `first` to before `end`. A table that none of them gave is skipped.
  // Sets `*cause` if it fails.
  Status deal(uint32_t first, uint32_t end, std::span<TableStep> tables,
              std::string* cause) noexcept;

 private:
  static constexpr size_t kOverheadBytes = 192;
  // A table keeps the bookkeeping for so many chunks between steps, which is about 100 KiB.
  static constexpr size_t kKeptChunksMax = 1024;

  struct BufferedChunk {
    Buffer* payload;
    Directory directory;
    Section only;  // A raw payload has this section in place of a directory.
    Magnitude peak;
    uint32_t rank;
    uint32_t earlier;  // The chunk of this rank that came before this one.
    std::shared_ptr<PeerArea> area = nullptr;
    size_t cost = 0;  // The bytes that count towards the limit on held bytes.
    std::span<Member* const> tables{};
    Node in_early_chunks{};

    std::span<const Section> sections() const noexcept {
      return {directory.sections ? directory.sections : &only, directory.count};
    }
    float* grads() const noexcept {
      return reinterpret_cast<float*>(directory.keys + directory.rows);
    }
  };
  struct Rank {
    uint32_t announced, held, latest;
  };

  static uint64_t id(uint32_t rank, uint32_t chunk) noexcept {
    return uint64_t{rank} << 32 | chunk;
  }

  static BufferedChunk describe(const Header& header, const Chunk& chunk) noexcept;
  Status measure(BufferedChunk* held, uint32_t dim, std::span<Member* const> tables) noexcept;
  bool keep(const Header& header, BufferedChunk held) noexcept;

  Workspace* const workspace_;
  uint64_t refused_key_ = 0;
  const Member* refused_table_ = nullptr;
  std::pmr::unsynchronized_pool_resource nodes_;
  std::pmr::unordered_map<uint64_t, BufferedChunk> chunks_{&nodes_};
  std::pmr::unordered_map<uint32_t, Rank> ranks_{&nodes_};
  Array<const BufferedChunk*> ordered_;
  Array<Rows> dealt_;
  uint32_t complete_ranks_ = 0;
  size_t bytes_ = 0;
};

}  // namespace stepwire
