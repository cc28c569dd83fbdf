#pragma once

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <mutex>

#include "base/profile.hpp"

namespace stepwire {

// Fork-join helpers for one owner thread. The owner works too, and pieces go to whoever asks first,
// so a helper that gets no core costs nothing.
class ThreadPool {
 public:
  // Calls work(begin, end) for pieces that cover 0..count, and returns when all are done.
  template <class Work>
  void parallel_for(size_t count, size_t piece, const Work& work) noexcept {
    // Waking a helper takes about as long as a piece or two.
    if (count < 4 * piece || !can_share()) return work(size_t{0}, count);
    for_pieces(count, piece, work);
  }

  // Calls work(n) for each of some items whose sizes differ, such as the tables of a step. `piece`
  // is in the unit of size(n). An item that is a large part of all may call parallel_for() itself.
  template <class Size, class Work>
  void for_each(size_t count, size_t piece, const Size& size, const Work& work) noexcept {
    size_t total = 0, shared = 0;
    for (size_t n = 0; count > 1 && n < count; ++n) total += size(n);
    const size_t shared_size_max = total >= 4 * piece && can_share() ? total / 3 : 0;
    for (size_t n = 0; n < count; ++n) {
      if (shared_size_max && size(n) <= shared_size_max) {
        shared += size(n) + 1;
      } else {
        work(n);
      }
    }
    if (!shared) return;
    for_pieces(count, std::max<size_t>(count * piece / shared, 1), [&](size_t n, size_t end) {
      for (; n < end; ++n) {
        if (size(n) <= shared_size_max) work(n);
      }
    });
  }

  // Has a helper call task(context), while the owner calls work(), which may share its own pieces.
  template <class Work>
  void beside(void (*task)(void*), void* context, const Work& work) noexcept {
    offer(task, context);
    work();
    finish_task();
  }

  // Shares the work as parallel_for() does, however few the pieces are. can_share() must hold.
  template <class Work>
  void for_pieces(size_t count, size_t piece, const Work& work) noexcept {
    run({count, piece, &work, [](const void* context, size_t begin, size_t end) noexcept {
           (*static_cast<const Work*>(context))(begin, end);
         }});
  }

  size_t size() const noexcept { return 1 + helpers_.load(std::memory_order_relaxed); }
  bool can_share() const noexcept {
    return !is_running_ && helpers_.load(std::memory_order_relaxed);
  }

  Profile profile;

  // A helper thread stays in here until stop().
  void help() noexcept;
  void stop() noexcept;

 private:
  struct Job {
    size_t count, piece;
    const void* context;
    void (*work)(const void* context, size_t begin, size_t end) noexcept;
  };

  struct Helper {
    int thread;
    const Helper* next;
  };

  void keep_helpers_away() noexcept;
  void run(const Job& job) noexcept;
  void take_pieces() noexcept;
  void offer(void (*task)(void*), void* context) noexcept;
  void take_task() noexcept;
  void finish_task() noexcept;

  enum Task : uint32_t { kNone, kOffered, kTaken, kAwaited };
  std::atomic<uint32_t> task_state_{kNone};
  void (*task_)(void*) = nullptr;
  void* task_context_ = nullptr;
  Job job_{};
  bool is_running_ = false;          // A piece of a job does its own work alone.
  std::atomic<int64_t> untaken_{0};  // The count may go below zero.
  std::atomic<int64_t> unfinished_{0};
  std::atomic<uint32_t> round_{0};
  std::atomic<uint32_t> helpers_{0};
  std::atomic<bool> stopped_{false};
  std::mutex joining_;
  const Helper* first_helper_ = nullptr;
  int avoided_core_ = -1;
  uint32_t placed_helpers_ = 0;
};

}  // namespace stepwire
