// Where one shard of a table stands in a repair. docs/internals/protocol.md has the rules.
#pragma once

#include <cstdint>

#include "base/hash.hpp"

namespace stepwire {

enum class RepairMove {
  kStep,          // A step that cannot be undone, or a load, which nothing comes before.
  kUndoableStep,  // A synchronous step, on a store that can undo it.
  kUnevenStep,    // An asynchronous step, which the other shards may never get.
  kConfirm,       // Every shard has the last step.
  kFreeze,
  kUndo,
  kLevel,  // Empty steps or skips, which the other shards may never hear of.
  kThaw,
};

// Says which state a shard of a table is in. Both hashes have 63 bits.
struct Hashes {
  static constexpr uint64_t kFirstStamp = 1;

  // Every change to this shard is chained in. The shards' histories add up to the table's version.
  uint64_t history = 0;
  // The stamp stands for the last undoable step, by its number and seats, so shards that have had
  // the same batches have the same one. After a synchronous step that cannot be undone it is 0.
  uint64_t stamp = kFirstStamp;

  void chain(uint64_t change) noexcept { history = mix64(history + mix64(change + 1)) >> 1; }
};

class RepairState {
 public:
  RepairState() = default;
  RepairState(bool is_undoable, bool is_uneven, bool is_frozen) noexcept
      : phase_(Phase((is_undoable ? kUndoable
                      : is_uneven ? kUneven
                                  : kFinal) +
                     (is_frozen ? kFrozenFinal : 0))) {}

  bool allows(RepairMove move) const noexcept { return next(move) != kRefused; }
  // The move must be allowed.
  void take(RepairMove move) noexcept { phase_ = next(move); }

  bool is_undoable() const noexcept { return phase_ == kUndoable || phase_ == kFrozenUndoable; }
  bool is_uneven() const noexcept { return phase_ == kUneven || phase_ == kFrozenUneven; }
  bool is_frozen() const noexcept { return phase_ >= kFrozenFinal; }

  Hashes now, undone;         // The table would have the second if its last step were undone.
  uint64_t step_session = 0;  // The session that made the last step.
  bool step_is_skip = false;  // The last step left this table out.
  uint64_t epoch = 0;         // The last repair that froze the table.

 private:
  // A phase says what the last step is, and whether a repair holds the table.
  enum Phase : uint8_t {
    kFinal,
    kUndoable,
    kUneven,
    kFrozenFinal,
    kFrozenUndoable,
    kFrozenUneven,
    kRefused
  };

  // A step thaws a table, because only a session that takes no part in repairs can make one then.
  // clang-format off
  static constexpr Phase kNext[8][6] = {
      // From:       final         undoable         uneven         frozen: final undoable         uneven
      /* step */     {kFinal,       kFinal,          kFinal,        kFinal,        kFinal,          kFinal},
      /* undoable */ {kUndoable,    kUndoable,       kUndoable,     kUndoable,     kUndoable,       kUndoable},
      /* uneven */   {kUneven,      kUneven,         kUneven,       kUneven,       kUneven,         kUneven},
      /* confirm */  {kFinal,       kFinal,          kUneven,       kFrozenFinal,  kFrozenFinal,    kFrozenUneven},
      /* freeze */   {kFrozenFinal, kFrozenUndoable, kFrozenUneven, kFrozenFinal,  kFrozenUndoable, kFrozenUneven},
      /* undo */     {kRefused,     kRefused,        kRefused,      kRefused,      kFrozenFinal,    kRefused},
      /* level */    {kRefused,     kRefused,        kRefused,      kFrozenUneven, kFrozenUneven,   kFrozenUneven},
      /* thaw */     {kRefused,     kRefused,        kRefused,      kFinal,        kUndoable,       kUneven},
  };
  // clang-format on

  Phase next(RepairMove move) const noexcept { return kNext[static_cast<int>(move)][phase_]; }

  Phase phase_ = kFinal;
};

}  // namespace stepwire
