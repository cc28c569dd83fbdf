// A place is memory of one side, outside its ring, that the other side's card may write for a
// while. It is named by 64 bits: its key, and then the address of its first byte under that key.
#pragma once

#include <infiniband/verbs.h>

#include "base/byte_queue.hpp"
#include "os/descriptor.hpp"

namespace stepwire {

// The places that the peer may write now. Each has a key of its own, for exactly its bytes.
class OwnPlaces {
 public:
  // Returns an errno, or 0.
  [[nodiscard]] int open(ibv_pd* domain, uint64_t owner, char* start, size_t bytes,
                         uint64_t* place) noexcept;
  // Closes the owner's places, or everyone's. Returns false if the card may still write to one.
  [[nodiscard]] bool close(uint64_t owner) noexcept;
  size_t count() const noexcept { return count_; }

  static constexpr uint64_t kEveryone = 0;

 private:
  struct Open {
    uint64_t owner;
    ibv_mr* region;
  };

  Array<Open> open_;
  size_t count_ = 0;
  Origin origin_;
};

// The bytes of our stream from `start` to before `end` go to the peer's `address`, not to its ring.
struct Diversion {
  uint64_t start, end, address;
  uint32_t key;
};

// The diversions whose bytes have not all been posted, in the stream's order.
class Diversions {
 public:
  // Returns false when memory is short.
  [[nodiscard]] bool add(uint64_t start, size_t bytes, uint64_t place, uint64_t offset) noexcept;
  // Returns the first that ends after `position`. If there is none, it starts at the end of time.
  Diversion next(uint64_t position) noexcept;

 private:
  ByteQueue queue_;
};

}  // namespace stepwire
