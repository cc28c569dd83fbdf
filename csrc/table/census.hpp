#pragma once

#include <bit>
#include <cstdint>

#include "base/array.hpp"

namespace stepwire {

// Counts the entries that have not expired, exactly, without visiting them: it knows how many were
// last touched at each of the latest clocks. A stamp is the low 32 bits of a clock.
class Census {
 public:
  Census(uint32_t evict_after, uint64_t clock) noexcept
      : evict_after_(evict_after), mask_(std::bit_ceil(evict_after + 1) - 1), clock_(clock) {}

  uint32_t now() const noexcept { return static_cast<uint32_t>(clock_); }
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
    if (!expired(stamp)) --cohorts_[stamp & mask_], --alive_;
  }

  void advance() noexcept {
    if (++clock_ < evict_after_) return;
    uint32_t& oldest = cohorts_[(clock_ - evict_after_) & mask_];
    alive_ -= oldest;
    oldest = 0;
  }

 private:
  const uint32_t evict_after_;
  const uint32_t mask_;
  uint64_t clock_;
  size_t alive_ = 0;
  size_t cleared_ = 0;
  Array<uint32_t> cohorts_;
};

}  // namespace stepwire
