#pragma once

#include <cstddef>
#include <cstdint>

namespace stepwire {

// Counts the memory of one server, for its one thread.
struct Budget {
  size_t limit = SIZE_MAX;         // The tables grow no larger.
  size_t stored_limit = SIZE_MAX;  // Stored tables that need more than this are refused.
  size_t total_limit = SIZE_MAX;   // The tables and the scratch together stay within this.

  size_t used = 0;     // The tables take so much.
  size_t scratch = 0;  // Requests and the working arrays of steps take so much.

  // An index gets a new salt when its table is rebuilt, so the same keys may then take more room.
  // Stored tables are therefore judged by these two figures, which do not depend on the salt.
  size_t needed = 0;       // The least that the tables' live entries can take.
  size_t index_slack = 0;  // The part of `used` that the luckiest salt would have saved.

  bool recovering = false;  // The changes come from the log, so they have fitted before.
  bool overdraft = false;   // `limit` is lifted for the change in hand.

  bool has_room(size_t bytes) const noexcept { return used + scratch + bytes <= total_limit; }
  bool allows(size_t bytes) const noexcept {
    return !bytes || ((overdraft || used + bytes <= limit) && has_room(bytes));
  }
  [[nodiscard]] bool charge(size_t bytes) noexcept {
    if (!allows(bytes)) return false;
    used += bytes;
    return true;
  }

  // The salt also decides when expired entries are swept, and so how much memory a replay leaves
  // free in each table. That is why a recovery counts live entries alone.
  bool holds_stored() const noexcept {
    return (recovering ? needed : used - index_slack) <= stored_limit;
  }
};

// Lifts a budget's limit while it lives.
class Overdraft {
 public:
  explicit Overdraft(Budget* budget) noexcept : budget_(budget) { budget_->overdraft = true; }
  Overdraft(const Overdraft&) = delete;
  ~Overdraft() { budget_->overdraft = false; }

 private:
  Budget* const budget_;
};

}  // namespace stepwire
