#pragma once

#include <bit>
#include <cstdint>

#include "base/array.hpp"

namespace stepwire {

// Counts the entries that have not expired, exactly, without visiting them: it knows how many were
// last touched at each of the latest clocks. A stamp is the low 32 bits of a clock.
class AgeHistogram {
 public:
  AgeHistogram(uint32_t evict_after, uint64_t clock) noexcept
      : evict_after_(evict_after), mask_(std::bit_ceil(evict_after + 1) - 1), clock_(clock) {}

  uint32_t now() const noexcept { return static_cast<uint32_t>(clock_); }
  uint32_t evict_after() const noexcept { return evict_after_; }
  bool expired(uint32_t stamp) const noexcept { return now() - stamp >= evict_after_; }
  // The whole clock of a stamp that has not expired.
  int64_t clock_of(uint32_t stamp) const noexcept { return clock_ - (now() - stamp); }
  bool expired_since(int64_t clock) const noexcept { return clock_ - clock >= evict_after_; }
  size_t alive() const noexcept { return alive_; }

  // Makes room for stamps up to now() + 1. The ring grows with the steps, not with evict_after.
  [[nodiscard]] bool reserve() noexcept {
    const size_t wanted = std::min<uint64_t>(clock_ + 2, uint64_t{mask_} + 1);
    if (!cohorts_.reserve(wanted, cleared_)) return false;
    for (; cleared_ < wanted; ++cleared_) cohorts_[cleared_] = 0;
    return true;
  }
  void add(uint32_t stamp) noexcept { ++cohorts_[stamp & mask_], ++alive_; }
  void remove(uint32_t stamp) noexcept {
    if (!expired(stamp) || is_ahead(stamp)) {
      --cohorts_[stamp & mask_], --alive_;
    } else if (is_revivable(stamp)) {
      --revivable_;
    }
  }

  // With `undoable`, retreat() can bring back what expires now, until confirm() or the next step.
  void advance(bool undoable) noexcept {
    revivable_ = 0;
    if (++clock_ < evict_after_) return;
    uint32_t& oldest = cohorts_[(clock_ - evict_after_) & mask_];
    if (undoable) revivable_ = oldest;
    alive_ -= oldest;
    oldest = 0;
  }
  void confirm() noexcept { revivable_ = 0; }
  void retreat() noexcept {
    if (revivable_) cohorts_[(clock_ - evict_after_) & mask_] = revivable_;
    alive_ += revivable_;
    revivable_ = 0;
    --clock_;
  }
  size_t revivable() const noexcept { return revivable_; }
  bool is_revivable(uint32_t stamp) const noexcept {
    return revivable_ && now() - stamp == evict_after_;
  }
  // A retreat leaves the entries of the step that it undoes ahead of the clock.
  bool is_ahead(uint32_t stamp) const noexcept { return stamp == now() + 1; }
  size_t ahead() const noexcept { return cohorts_[(clock_ + 1) & mask_]; }

 private:
  const uint32_t evict_after_;
  const uint32_t mask_;
  uint64_t clock_;
  size_t alive_ = 0;
  size_t revivable_ = 0;
  size_t cleared_ = 0;
  Array<uint32_t> cohorts_;
};

}  // namespace stepwire
