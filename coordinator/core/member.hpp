#pragma once

#include <cstdint>
#include <string>

#include "coordinator/core/repair_state.hpp"
#include "merge/merge.hpp"

namespace stepwire {

class Steps;

// A table as the sessions on it see it.
struct Member {
  std::string name;
  uint32_t dim;  // Sessions must use this dim, unless it is 0.

  int64_t clock = 0;    // The steps that the table has had, in all its sessions.
  int64_t skipped = 0;  // The steps among those that every rank left the table out of.
  RepairState repair{};
  uint64_t generation = 0;  // Each opened session on the table has a higher one.

  bool is_dense = false;
  bool can_skip = false, can_undo = false;  // The table's store decides these two.
  uint32_t pauses = 0;
  Steps* lead = nullptr;  // The keeper of the table's live session, if there is one.
  // Only the host uses the last two fields.
  uint64_t id = 0;
  void* served_table = nullptr;  // In stepwire's server, this is a Python `ServedTable`.
};

// One table's part in a step.
struct TableStep {
  Member* table;
  std::span<Rows> chunks;
  Merged merged;
  float learning_rate;
  uint32_t first_rank;  // The lowest rank that gave the table.
  bool is_skipped, is_undoable;
  bool is_written;  // A sink that fails half-way sets this for the tables that it has changed.
  size_t rows = 0;  // The rows of all its chunks.
  Merge::Place place{};
  MergeResult merge_result = MergeResult::kMerged;
};

}  // namespace stepwire
