#include "base/thread_pool.hpp"

#include <linux/futex.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <utility>

#include "base/float_mode.hpp"
#include "base/spinner.hpp"

namespace stepwire {
namespace {

// std::atomic::notify_all counts sleepers in a table that each extension module has its own copy
// of, and so would miss those in another.
void futex(std::atomic<uint32_t>& word, int operation, uint32_t value) noexcept {
  syscall(SYS_futex, &word, operation, value, nullptr, nullptr, 0);
}

}  // namespace

void ThreadPool::run(const Job& job) noexcept {
  const Timed timed(&profile.shared, SIZE_MAX);
  keep_helpers_away();
  const int64_t pieces = (job.count + job.piece - 1) / job.piece;
  job_ = job;
  is_running_ = true;
  unfinished_.store(pieces, std::memory_order_relaxed);
  // Pairs with the acquire in take_pieces(): whoever wins a piece sees the job and its inputs.
  untaken_.store(pieces, std::memory_order_release);
  ++round_;
  futex(round_, FUTEX_WAKE_PRIVATE, std::min<int64_t>(pieces - 1, INT32_MAX));
  take_pieces();
  // Pairs with the release in take_pieces(): we see what the helpers wrote.
  while (unfinished_.load(std::memory_order_acquire)) sched_yield();
  is_running_ = false;
}

// In a virtual machine the kernel takes a halted core for a busy one, and so wakes a helper on the
// owner's own core, where it is of no use.
void ThreadPool::keep_helpers_away() noexcept {
  const int core = sched_getcpu();
  const uint32_t helpers = helpers_.load(std::memory_order_acquire);
  if (core == avoided_core_ && helpers == placed_helpers_) return;
  avoided_core_ = core;
  placed_helpers_ = helpers;
  cpu_set_t others;
  if (core < 0 || sched_getaffinity(0, sizeof(others), &others)) return;
  if (CPU_COUNT(&others) > 1) CPU_CLR(core, &others);
  const std::lock_guard lock(joining_);
  // A refusal only costs speed.
  for (const Helper* helper = first_helper_; helper; helper = helper->next) {
    sched_setaffinity(helper->thread, sizeof(others), &others);
  }
}

void ThreadPool::take_pieces() noexcept {
  for (int64_t left; (left = untaken_.fetch_sub(1, std::memory_order_acquire)) > 0;) {
    const size_t begin = (left - 1) * job_.piece;
    const int64_t began = now_ns();
    job_.work(job_.context, begin, std::min(begin + job_.piece, job_.count));
    profile.shared_work.fetch_add(now_ns() - began, std::memory_order_relaxed);
    unfinished_.fetch_sub(1, std::memory_order_release);
  }
}

void ThreadPool::offer(void (*task)(void*), void* context) noexcept {
  if (!can_share()) return task(context);
  keep_helpers_away();
  task_ = task;
  task_context_ = context;
  task_state_ = kOffered;
  ++round_;
  futex(round_, FUTEX_WAKE_PRIVATE, 1);
}

void ThreadPool::take_task() noexcept {
  if (uint32_t offered = kOffered; task_state_.compare_exchange_strong(offered, kTaken)) {
    task_(task_context_);
    if (task_state_.exchange(kNone) == kAwaited) futex(task_state_, FUTEX_WAKE_PRIVATE, 1);
  }
}

void ThreadPool::finish_task() noexcept {
  take_task();
  // The task may be waiting for a disk, which can take too long to spin for.
  for (Spinner spinner = Spinner::patient(); task_state_ != kNone;) {
    if (spinner.spin(now_ns())) continue;
    uint32_t taken = kTaken;
    task_state_.compare_exchange_strong(taken, kAwaited);
    futex(task_state_, FUTEX_WAIT_PRIVATE, kAwaited);
  }
}

void ThreadPool::help() noexcept {
  const StandardFloats standard;
  Spinner spinner = Spinner::patient();
  Helper self{static_cast<int>(syscall(SYS_gettid)), nullptr};  // glibc 2.28 has no gettid().
  {
    const std::lock_guard lock(joining_);
    self.next = std::exchange(first_helper_, &self);
    ++helpers_;
  }
  for (uint32_t seen = round_; !stopped_;) {
    if (round_ != seen) {
      seen = round_;
      spinner.found_work(now_ns());
      take_task();
      take_pieces();
    } else if (!spinner.spin(now_ns())) {
      futex(round_, FUTEX_WAIT_PRIVATE, seen);
    }
  }
  const std::lock_guard lock(joining_);
  first_helper_ = nullptr;  // All the helpers are leaving.
  --helpers_;
}

void ThreadPool::stop() noexcept {
  stopped_ = true;
  ++round_;
  futex(round_, FUTEX_WAKE_PRIVATE, INT32_MAX);
}

}  // namespace stepwire
