#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <mutex>

namespace stepwire {

// Fork-join helpers for one owner thread. The owner works too, and pieces go to whoever asks first,
// so a helper that gets no core costs nothing.
class Crew {
 public:
  // Calls work(begin, end) for pieces that cover 0..count, and returns when all are done.
  template <class Work>
  void share(size_t count, size_t piece, const Work& work) noexcept {
    // Waking a helper takes about as long as a piece or two.
    if (count < 4 * piece || !helpers_.load(std::memory_order_relaxed))
      return work(size_t{0}, count);
    run({count, piece, &work, [](const void* context, size_t begin, size_t end) noexcept {
           (*static_cast<const Work*>(context))(begin, end);
         }});
  }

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

  Job job_{};
  std::atomic<int64_t> untaken_{0};  // May go below zero.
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
