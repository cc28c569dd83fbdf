#pragma once

#include "ring/segment.hpp"
#include "ring/shrink_guard.hpp"
#include "transports/stream/sockets.hpp"

namespace stepwire {

// A stream over two rings in shared memory.
//
// The Unix socket that the segment came over stays open. A byte on it wakes a sleeper, and its end
// tells of a dead peer, so one descriptor serves for both.
class ShmStream : public SocketStream {
 public:
  static constexpr uint32_t kRingBytesMin = 1 << 16, kRingBytesMax = 1 << 30;
  static constexpr size_t segment_bytes(size_t ring_bytes) noexcept {
    return RingSegment::kControlBytes + 2 * ring_bytes;
  }

  ShmStream(Descriptor connected, bool catch_sigbus) noexcept;
  // The side that dials calls this. The other side maps the segment at its first read.
  void send_segment(int segment);

  ssize_t read(const iovec* buffers, int count) override;
  ssize_t write(const iovec* buffers, int count) override;
  char* reserve(size_t size) override;
  void publish(size_t size) override;
  size_t reserved_bytes_max() const override;
  const char* lend(size_t size) override;
  void give_back() override;
  void keep_mapped() override { keeps_mapping_ = true; }
  bool offer_area(int fd) override;
  void accept_area() override;
  int prepare_sleep(bool writing) override;
  void wake(bool signalled) override;
  std::optional<uid_t> peer_user() override { return unix_peer_user(fd()); }
  void close() override;

 private:
  void map(int segment, bool is_server);
  void receive_segment();
  void ring_doorbell();
  // Takes one byte or more from the socket, and any descriptor. Returns false if there was none.
  bool listen_to_doorbell();

  RingSegment segment_;
  ShrinkGuard guard_;  // The guard comes after the segment, so that it is released first.
  const bool catch_sigbus_;
  bool keeps_mapping_ = false;
  Descriptor offered_;
  int ended_ = 0;  // The stream has ended with this errno, unless it is 0.
};

}  // namespace stepwire
