// A client's arrays that its server reads and writes where they lie. They share one sealed memfd,
// which cannot shrink and is not bound by the size of /dev/shm.
#pragma once

#include <cstddef>
#include <memory>
#include <vector>

#include "os/descriptor.hpp"
#include "ring/shrink_guard.hpp"

namespace stepwire {

// Only the pages that are used take memory.
inline constexpr size_t kAreaBytes = size_t{16} << 30;

// The client's side. Its user locks detach() and holds() against each other.
class OwnArea {
 public:
  OwnArea() = default;
  OwnArea(const OwnArea&) = delete;
  ~OwnArea();

  // create() and populate() return an errno, or 0. populate() gives some whole pages their memory.
  [[nodiscard]] int create() noexcept;
  [[nodiscard]] int populate(size_t offset, size_t bytes) noexcept;
  // Gives the memory of some whole pages back, and that of detached ones only on this side.
  void vacate(size_t offset, size_t bytes) noexcept;

  int fd() const noexcept { return file_.get(); }
  char* base() const noexcept { return base_; }
  // Whether the server sees these bytes.
  bool holds(const char* start, size_t bytes) const noexcept;
  // Puts private copies in the place of these bytes' pages, so that a server that is still using
  // them cannot touch the array, nor see it change. Returns false when memory is short.
  [[nodiscard]] bool detach(const char* start, size_t bytes) noexcept;

 private:
  Descriptor file_;
  char* base_ = nullptr;
  size_t page_bytes_ = 0;
  std::vector<bool> detached_;  // Each page has a flag, up to the last detached one.
};

// The server's side. The client can change any byte at any time.
class PeerArea : public std::enable_shared_from_this<PeerArea> {
 public:
  // Throws unless the file is an area.
  explicit PeerArea(const Descriptor& file);
  PeerArea(const PeerArea&) = delete;
  ~PeerArea();

  // Returns null unless so many bytes of floats lie there.
  char* at(uint64_t offset, uint64_t bytes) const noexcept {
    const bool fits = offset <= kAreaBytes && bytes <= kAreaBytes - offset;
    return fits && offset % sizeof(float) == 0 ? base_ + offset : nullptr;
  }

 private:
  char* base_;
  Origin origin_;
  ShrinkGuard guard_;  // A page that the system cannot supply is a SIGBUS too.
};

}  // namespace stepwire
