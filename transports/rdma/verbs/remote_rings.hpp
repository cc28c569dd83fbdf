// Two byte rings between two machines. Bytes are laid in a local ring and written to the same place
// in the peer's. Completions move the cursors that, in shared memory, the peer would move itself.
//
// A write needs room in the peer's ring and one of its receives. Both come back as credits in the
// immediates of the peer's writes. docs/internals/protocol.md has the rules.
#pragma once

#include <sys/uio.h>

#include "ring/ring.hpp"
#include "transports/rdma/verbs/pinned_ring.hpp"
#include "transports/rdma/verbs/places.hpp"
#include "transports/rdma/verbs/queue_pair.hpp"

namespace stepwire {

class RemoteRings {
 public:
  // Set-up goes: queue.open(), queue.connect(), pin(), aim().
  QueuePair queue;
  OwnPlaces places;
  // `ring_bytes` is a power of two below 2^24. Returns an errno, or 0.
  [[nodiscard]] int pin(size_t ring_bytes) noexcept;
  // Does the work of Stream::pin_area(). Returns an errno, or 0.
  [[nodiscard]] int pin_area(char* base, size_t bytes) noexcept;
  const ibv_mr& inbox() const noexcept { return incoming_.region(); }
  void aim(uint64_t address, uint32_t key) noexcept;
  // Posts an empty write, which needs no ring on either side.
  void knock() noexcept { post(0); }
  bool has_heard() const noexcept { return heard_; }

  // The next methods do the work of Stream's that have the same names.
  ssize_t read(const iovec* buffers, int count) noexcept;
  ssize_t write(const iovec* buffers, int count) noexcept;
  char* reserve(size_t size) noexcept;
  void publish(size_t size) noexcept;
  size_t skip(size_t size) noexcept;
  void divert(size_t after, size_t size, uint64_t place, uint64_t offset) noexcept;
  bool close_places(uint64_t owner) noexcept;
  // Returns false if there is no need to sleep.
  bool prepare_sleep(bool writing) noexcept;

  // Takes in every completion, and has the next one wake a sleeper. Returns false if some remain.
  bool listen() noexcept;
  // The last bytes written may never arrive if the rings are closed before this returns true.
  bool has_delivered() noexcept;
  // What has arrived can still be read. The first cause, an errno, is kept.
  void end(int cause) noexcept { ended_ = ended_ ? ended_ : cause; }
  int ended() const noexcept { return ended_; }
  // Returns the completion that ended the rings. Its status is success if none has.
  const ibv_wc& failed_completion() const noexcept { return failed_; }

  void close() noexcept;

 private:
  bool poll() noexcept;
  void take(const ibv_wc& completion) noexcept;
  bool is_possible(const RingControl& cursors) const noexcept;
  size_t room(size_t wanted) noexcept;
  void consume(size_t size) noexcept;
  void return_credits() noexcept;
  uint64_t position() const noexcept { return outgoing_cursors_.written; }
  // Returns null unless the buffer is long, and the device can send it from where it lies.
  const ibv_mr* region_of(const iovec& buffer) const noexcept;
  // The bytes are those at the ring's cursor, unless a region and a place in it are given.
  void post(size_t size, const ibv_mr* region = nullptr, const void* start = nullptr) noexcept;

  PinnedRing outgoing_, incoming_;
  Array<ibv_mr*> area_regions_;  // The regions follow one another, as the area has grown.
  size_t area_region_count_ = 0, area_bytes_ = 0;
  Diversions diversions_;
  Origin origin_;
  RingControl outgoing_cursors_{}, incoming_cursors_{};
  RingWriter writer_;
  RingReader reader_;
  size_t ring_bytes_ = 0;
  uint64_t peer_address_ = 0;
  uint32_t peer_key_ = 0;
  uint32_t peer_receives_ = QueuePair::kReceives;
  uint32_t owed_receives_ = 0, owed_bytes_ = 0;
  int ended_ = 0;
  ibv_wc failed_{};
  bool heard_ = false, draining_ = false;
};

}  // namespace stepwire
