#pragma once

#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <new>

namespace stepwire {

// A mutex with its condition, in the shape that Cython can call.
class Monitor {
 public:
  void lock() noexcept { mutex_.lock(); }
  void unlock() noexcept { mutex_.unlock(); }
  void notify_all() noexcept { changed_.notify_all(); }

  // Call with the lock held.
  void wait(int64_t timeout_ns) noexcept {
    std::unique_lock held(mutex_, std::adopt_lock);
    changed_.wait_for(held, std::chrono::nanoseconds(timeout_ns));
    held.release();
  }

  // A forked child calls this, since the threads that held or awaited the mutex do not exist there.
  void forget_other_threads() noexcept { new (this) Monitor; }

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
};

}  // namespace stepwire
