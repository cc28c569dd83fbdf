#pragma once

#include <cstdint>
#include <string>

#include "merge/merge.hpp"

namespace stepwire {

class Steps;

// A table as the sessions on it see it. docs/internals/protocol.md describes these fields under
// "Repairs".
struct Member {
  std::string name;
  uint32_t dim;  // The only one that sessions may use, or 0 for any.

  int64_t clock = 0;    // The steps that the table has had, in all its sessions.
  int64_t skipped = 0;  // Those of them that every rank left it out of.
  // The last step was asynchronous or levelled the table, so other shards may be at other clocks.
  bool uneven = false;
  uint64_t stamp = 0;         // It stands for the batches of the last step, if that was undoable.
  uint64_t undo_session = 0;  // The session that made the last step, while that can be undone.
  bool undo_is_skip = false;
  uint64_t epoch = 0;
  bool frozen = false;
  uint64_t generation = 0;

  bool can_skip = false, can_undo = false;  // These two depend on its store.
  uint32_t pauses = 0;
  Steps* lead = nullptr;  // It has the table's live session, if there is one.
  // The rest is for the host.
  uint64_t id = 0;
  void *store = nullptr, *owner = nullptr;
};

// One table's part in a step.
struct TableStep {
  Member* table;
  std::span<Rows> chunks;
  Merged merged;
  float learning_rate;
  uint32_t first_rank;  // The lowest that gave the table.
  bool is_skipped, is_undoable;
  bool is_written;  // A sink that fails half-way sets this for the tables that it has changed.
  size_t rows = 0;  // In its chunks.
  Merge::Place place{};
  MergeResult merge_result = MergeResult::kMerged;
};

}  // namespace stepwire
