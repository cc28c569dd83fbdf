#include "base/spinner.hpp"

#include <sys/resource.h>

#include <utility>

namespace stepwire {
namespace {

// Longer turns lose nothing much to a switch, and their threads are the kernel's to place.
constexpr int64_t kTurnNsMax = 100'000;
// A move costs some tens of microseconds, and is in vain where every core is busy.
constexpr int64_t kMoveEveryNs = 10'000'000;

void leave_core() noexcept {
  cpu_set_t allowed;
  const int core = sched_getcpu();
  if (core < 0 || sched_getaffinity(0, sizeof allowed, &allowed)) return;
  cpu_set_t others = allowed;
  CPU_CLR(core, &others);
  if (!sched_setaffinity(0, sizeof others, &others)) sched_setaffinity(0, sizeof allowed, &allowed);
}

}  // namespace

void Spinner::judge_core(int64_t now) noexcept {
  rusage usage{};
  getrusage(RUSAGE_THREAD, &usage);
  const int64_t switches = usage.ru_nivcsw - std::exchange(switches_, usage.ru_nivcsw);
  const int64_t elapsed_ns = now - std::exchange(judged_ns_, now);
  yielding_waits_ = 0;
  shares_core_ = switches > kJudgedWaits / 2 && elapsed_ns < kJudgedWaits * kTurnNsMax;
  if (!(shares_core_ && may_move && now - moved_ns_ > kMoveEveryNs)) return;
  moved_ns_ = now;
  leave_core();
}

}  // namespace stepwire
