// Pulls and steps on one or more tables of one storage. Small tables are shared among its threads,
// and a large one shares out its keys.
#pragma once

#include "table/table.hpp"

namespace stepwire {

struct TablePull {
  Table* table;
  const uint64_t* keys;
  size_t count;
  Entries::Id* ids;  // The ids hold until the table changes.
  char* out;         // Each key gets `dim` floats here, which need not be aligned.
};

// A pull has two halves. `for_step` says that a step is likely to carry these keys next. An absent
// key gives its initial row or zeros.
void locate(std::span<const TablePull> pulls, bool for_step) noexcept;
void gather(std::span<const TablePull> pulls, bool initial) noexcept;

// Looks up the keys of a chunk whose step is not complete yet, so that less is left for the last
// one. Only each part's table, keys and count are read, and `parts` is used up. Returns false if
// there was nothing worth doing.
bool locate_early(std::span<TablePull> parts) noexcept;

struct TableChange {
  Table* table;
  Merged* merged;
  Step step;
};

// A step has two halves, so that a server can log it in between. The first checks it and takes all
// the memory that it needs. A refusal changes nothing, and sets `*refuser` to a table's position.
// The second cannot fail, and nothing may use the storage until it has followed. With `is_logged`,
// the sums stay as they are from the first half on, whatever a client does to its memory.
[[nodiscard]] StepResult reserve_step(std::span<const TableChange> changes, size_t* refuser,
                                      bool is_logged = false) noexcept;
void write_step(std::span<const TableChange> changes) noexcept;
// Writes the step while a helper thread, if there is one, calls log(context).
void write_step_beside(std::span<const TableChange> changes, void (*log)(void*),
                       void* context) noexcept;

}  // namespace stepwire
