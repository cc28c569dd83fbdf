// When a step commits, for each mode of session.
#pragma once

#include "coordinator/core/steps.hpp"

namespace stepwire {

// kWait is no error, and is never sent: the answer has to wait for other ranks.
inline constexpr Status kWait = 255;
// A repair has come between a step and its answer.
inline constexpr Status kSendAgain = 37;

// A rule has no state of its own. A rule is only asked about a session of its mode.
class CommitRule {
 public:
  // Takes a chunk of a submit, and commits the step if that completes it. `earlier_steps` is how
  // many steps before its own an asynchronous submit stands for.
  virtual Status submit(Steps* steps, const Header& header, uint32_t earlier_steps,
                        Chunk* chunk) const = 0;
  // Commits whatever is complete, unless the session is held.
  virtual Status commit_complete(Steps* steps) const = 0;
  // The last step that has been applied, as this rank counts them.
  virtual int64_t committed_for(const Steps& steps, uint32_t rank) const noexcept = 0;
  // Whether the table has all that a rank at `header.step` must see: OK, kWait or a refusal.
  virtual Status may_pull(const Steps& steps, const Header& header) const noexcept = 0;
  // Whether the other ranks are waiting for this open one.
  virtual bool is_awaited(const Steps& steps, uint32_t rank) const noexcept = 0;

 protected:
  ~CommitRule() = default;
};

const CommitRule& rule_for(Mode mode) noexcept;

inline bool is_awaited(const Steps& steps, uint32_t rank) noexcept {
  return rule_for(steps.session.mode).is_awaited(steps, rank);
}

}  // namespace stepwire
