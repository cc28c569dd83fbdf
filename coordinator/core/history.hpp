#pragma once

#include <algorithm>
#include <cstdint>
#include <new>
#include <string>
#include <vector>

namespace stepwire {

struct PastSession {
  uint64_t id;
  int64_t committed;
  bool failed;
  std::string cause;  // Why it failed.
};

// A table's latest sessions that are over, so that a late payload of one cannot start it again.
class History {
 public:
  static constexpr size_t kSessionsMax = 1024;

  // Makes room for one more and for a live session's end, so that add() cannot fail. False when
  // memory is short.
  [[nodiscard]] bool reserve() noexcept {
    try {
      if (ring_.size() + 2 > ring_.capacity())
        ring_.reserve(std::min(2 * ring_.size() + 2, kSessionsMax));
      return true;
    } catch (const std::bad_alloc&) {
      return false;
    }
  }

  void add(PastSession past) noexcept {
    if (ring_.size() < kSessionsMax) return ring_.push_back(std::move(past));
    ring_[oldest_] = std::move(past);
    oldest_ = (oldest_ + 1) % kSessionsMax;
  }

  const PastSession* find(uint64_t id) const noexcept {
    for (const PastSession& past : ring_) {
      if (past.id == id) return &past;
    }
    return nullptr;
  }

  void set_committed(uint64_t id, int64_t committed) noexcept {
    for (PastSession& past : ring_) {
      if (past.id == id) past.committed = committed;
    }
  }

  size_t size() const noexcept { return ring_.size(); }
  // The oldest is at 0.
  const PastSession& operator[](size_t n) const noexcept {
    return ring_[(oldest_ + n) % kSessionsMax];
  }

 private:
  std::vector<PastSession> ring_;
  size_t oldest_ = 0;
};

}  // namespace stepwire
