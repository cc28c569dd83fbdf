#pragma once

#include <sched.h>

#include <algorithm>
#include <cstdint>

#include "os/clock.hpp"

namespace stepwire {

// Decides how long a waiter polls before it sleeps: longer while that pays, less when it does not.
class Spinner {
 public:
  // A server's threads are patient: the pauses within a large step are this long, and a core that
  // has halted in one comes back late.
  static Spinner patient() noexcept {
    Spinner spinner;
    spinner.budget_max_ns_ = 2'000'000;
    return spinner;
  }

  // Call when there is nothing to do. Returns true to poll again, and false to sleep.
  bool spin(int64_t now) noexcept {
    if (!since_ns_) since_ns_ = now;
    const int64_t waited_ns = now - since_ns_;
    if (waited_ns >= budget_ns_) return false;
    // With more processes than cores, the one that we wait for may need this core.
    if (waited_ns >= kBusyNs || shares_core_) {
      sched_yield();
      has_yielded_ = true;
    }
    return true;
  }

  // Call when the wait is over, whether it ended spinning or asleep.
  void found_work(int64_t now) noexcept {
    if (!since_ns_) return;
    const bool was_short = now - since_ns_ < budget_max_ns_;
    budget_ns_ =
        std::clamp(was_short ? budget_ns_ * 2 : budget_ns_ / 2, kBudgetMinNs, budget_max_ns_);
    since_ns_ = 0;
    if (has_yielded_ && ++yielding_waits_ == kJudgedWaits) judge_core(now);
    has_yielded_ = false;
  }

  // The kernel leaves two threads that yield to each other on one core, even beside an idle one,
  // and their round trips then take five times as long. With this, ours moves by itself. Only a
  // thread that is stepwire's own may.
  bool may_move = false;

 private:
  static constexpr int64_t kBusyNs = 3'000;  // A small request's round trip fits in this.
  static constexpr int64_t kBudgetMinNs = 10'000;
  static constexpr int kJudgedWaits = 32;

  // Finds out whether other threads ran on this core during the latest waits.
  void judge_core(int64_t now) noexcept;

  int64_t since_ns_ = 0;
  int64_t budget_max_ns_ = 200'000;  // A few times the cost of a sleep and a wake.
  int64_t budget_ns_ = budget_max_ns_;
  bool has_yielded_ = false, shares_core_ = false;
  int yielding_waits_ = 0;
  int64_t judged_ns_ = 0, switches_ = 0, moved_ns_ = 0;
};

}  // namespace stepwire
