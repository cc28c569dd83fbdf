#pragma once

#include <infiniband/verbs.h>

#include <cstddef>
#include <cstdint>

#include "os/descriptor.hpp"

namespace stepwire {

// Where the other queue pair is, and how packets get there.
struct Path {
  uint32_t number, first_packet, mtu_bytes;
  uint16_t lid;  // The LID is 0 on RoCE, which goes by GID.
  uint8_t gid[16];
  uint8_t traffic_class, service_level;
  bool needs_grh;  // InfiniBand packets then have a global route header, as RoCE's always do.
};

// A reliable-connected queue pair, and the verbs objects under it. Pairs share only the device, so
// a peer's key opens no other connection's memory. Calls that can fail return an errno, or 0.
class QueuePair {
 public:
  // Each write that arrives uses up a receive. The number is part of the protocol.
  static constexpr uint32_t kReceives = 64;

  QueuePair() = default;
  QueuePair(const QueuePair&) = delete;
  ~QueuePair() { close(); }

  // The device must stay open until close().
  [[nodiscard]] int open(ibv_context* device, uint8_t port, uint8_t gid_index, uint16_t pkey_index);
  [[nodiscard]] int connect(const Path& path, uint32_t first_packet) noexcept;
  // The memory registered in domain() must be let go between these two.
  void stop() noexcept;
  void close() noexcept;

  uint32_t number() const noexcept { return queue_->qp_num; }
  ibv_pd* domain() const noexcept { return domain_; }
  // The descriptor is readable when a completion has followed arm().
  int fd() const noexcept { return channel_->fd; }

  uint32_t free_slots() const noexcept { return kSlots - (posted_ - completed_); }
  bool is_drained() const noexcept { return posted_ == completed_; }
  // Posts an RDMA write with an immediate, which takes a slot. `source` may be empty.
  [[nodiscard]] int write(ibv_sge source, uint64_t address, uint32_t key,
                          uint32_t immediate) noexcept;
  // Asks to hear when every write so far has arrived, which is_drained() then tells. Takes a slot.
  [[nodiscard]] int drain() noexcept;
  [[nodiscard]] int post_receives(uint32_t count) noexcept;
  // Calls ibv_poll_cq, and frees the slots of the writes that have completed.
  int poll(ibv_wc* completions, int count) noexcept;

  // Completions from before this call wake nobody, so poll() must follow it.
  [[nodiscard]] int arm() noexcept;
  // Returns false if fd() had nothing.
  bool take_event() noexcept;

 private:
  // The slots hold a write to each of the peer's receives, and those whose completion is to come.
  static constexpr uint32_t kSlots = 2 * kReceives;
  // A completion frees the slots before it too, so few writes need to ask for one.
  static constexpr uint32_t kSignalEvery = 32;

  int create_queue() noexcept;
  int post(ibv_send_wr& request) noexcept;

  ibv_pd* domain_ = nullptr;
  ibv_comp_channel* channel_ = nullptr;
  Descriptor channel_fd_;  // libibverbs closes it, but a forked child must let go of it too.
  Origin origin_;
  ibv_cq* completions_ = nullptr;
  ibv_qp* queue_ = nullptr;
  uint64_t posted_ = 0, completed_ = 0;
  uint32_t inline_bytes_ = 0;
  uint8_t port_ = 0, gid_index_ = 0;
  bool armed_ = false;
};

}  // namespace stepwire
