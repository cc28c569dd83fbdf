#pragma once

#include <algorithm>
#include <atomic>
#include <span>

#include "base/budget.hpp"

namespace stepwire {

// What all the watchers of one storage share. Helper threads add to the counts, for different
// tables.
struct Watching {
  // With less room than this, a reader could hardly get through a table that is being trained.
  static constexpr size_t kRoomMin = size_t{8} << 20, kPreImageBytesMax = size_t{256} << 20;

  // What the tables and the scratch leave of the limits, but at least kRoomMin.
  size_t room() const noexcept {
    const size_t limit = std::min(
        budget->limit, budget->total_limit - std::min(budget->total_limit, budget->scratch));
    return std::max(limit - std::min(limit, budget->used), kRoomMin);
  }
  bool is_out_of_room() const noexcept { return pre_image_bytes > kRoomMin && bytes > room(); }
  // The pre-images are over their bound.
  bool is_full() const noexcept { return pre_image_bytes > kPreImageBytesMax || is_out_of_room(); }

  const Budget* const budget;
  std::atomic<size_t> bytes{0}, pre_image_bytes{0};  // The second count is part of the first.
  // The pre-images are over their bound, or a change that a follower waits for has come. The
  // server's loop looks at this flag after each round.
  std::atomic<bool> wants_attention{false};
  uint64_t steps = 0;  // The steps on all tables.
};

// A watcher hears of every change to a table's entries, on the thread that makes it. An id is
// Entries::Id.
class Watcher {
 public:
  Watcher() = default;
  Watcher(const Watcher&) = delete;

  // Some of the ids may be kAbsent, or those of expired entries.
  virtual void will_change(std::span<const uint64_t> keys, const uint32_t* ids) noexcept = 0;
  virtual void will_free(uint64_t key, uint32_t id) noexcept = 0;
  virtual void has_placed(uint64_t key, uint32_t id) noexcept = 0;
  // The clock by which entries expire has been turned back a step.
  virtual void has_retreated() noexcept {}
  // The table has ended.
  virtual void lose_track() noexcept {}

 protected:
  ~Watcher() = default;
};

}  // namespace stepwire
