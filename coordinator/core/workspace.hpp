#pragma once

#include "base/buffer_pool.hpp"
#include "base/list.hpp"
#include "base/thread_pool.hpp"
#include "merge/merge.hpp"

namespace stepwire {

// The memory that tables share when one thread serves them all.
struct Workspace {
  // Ranks that are ahead wait in memory, so without a cap one job could exhaust the server.
  static constexpr size_t kHeldBytesDefault = size_t{4} << 30;

  Workspace() noexcept { early_chunks.init(nullptr); }

  // Call this before any use. With null, the memory is counted nowhere.
  void count_in(Budget* budget) noexcept {
    pool.count_in(budget);
    merge.scratch.count_in(budget);
  }

  // Frees what has not been needed since the last call.
  void trim() noexcept {
    pool.trim();
    merge.scratch.trim();
  }

  BufferPool pool;
  Merge merge;
  Node early_chunks;  // ChunkCollector::take_early() takes from this list.
  ThreadPool no_helpers;
  ThreadPool* threads = &no_helpers;
  size_t held_bytes_max = kHeldBytesDefault;  // The cap is on one session's step in flight.
};

}  // namespace stepwire
