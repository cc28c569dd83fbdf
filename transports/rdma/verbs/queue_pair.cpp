#include "transports/rdma/verbs/queue_pair.hpp"

#include <endian.h>
#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <bit>
#include <cerrno>
#include <cstring>
#include <initializer_list>
#include <utility>

namespace stepwire {
namespace {

// 4.096 us * 2^16 is 0.27 s, so a peer that has gone is an error after about 2 s.
constexpr uint8_t kAckTimeoutPower = 16;
// On soft-RoCE, 7 means for ever.
constexpr uint8_t kRetries = 6;
constexpr uint8_t kHopLimit = 64;

int last_error() noexcept { return errno ? errno : EIO; }

// The manual promises an errno, but providers also return -1, or minus an errno. Negated once more
// on its way out of a read, that would pass for a count of bytes.
constexpr int as_errno(int result) noexcept {
  return result == -1 ? EIO : result < 0 ? -result : result;
}
static_assert(as_errno(0) == 0 && as_errno(-1) == EIO && as_errno(-ENOMEM) == as_errno(ENOMEM));

}  // namespace

int QueuePair::open(ibv_context* device, uint8_t port, uint8_t gid_index, uint16_t pkey_index) {
  port_ = port;
  gid_index_ = gid_index;
  if (!(domain_ = ibv_alloc_pd(device))) return last_error();
  if (!(channel_ = ibv_create_comp_channel(device))) return last_error();
  channel_fd_ = Descriptor(channel_->fd);
  if (fcntl(channel_->fd, F_SETFL, O_NONBLOCK)) return last_error();
  // A failure completes every request, signalled or not.
  completions_ = ibv_create_cq(device, kSlots + kReceives, nullptr, channel_, 0);
  if (!completions_) return last_error();
  if (const int cause = create_queue()) return cause;

  ibv_qp_attr state{};
  state.qp_state = IBV_QPS_INIT;
  state.port_num = port;
  state.pkey_index = pkey_index;
  state.qp_access_flags = IBV_ACCESS_REMOTE_WRITE;
  const int fields = IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS;
  if (const int cause = as_errno(ibv_modify_qp(queue_, &state, fields))) return cause;
  return post_receives(kReceives);
}

int QueuePair::create_queue() noexcept {
  // Verbs has no way to ask how much a device can send inline, other than to try.
  for (const uint32_t inline_bytes : {256, 64, 0}) {
    ibv_qp_init_attr wanted{};
    wanted.qp_type = IBV_QPT_RC;
    wanted.send_cq = wanted.recv_cq = completions_;
    wanted.cap = {.max_send_wr = kSlots,
                  .max_recv_wr = kReceives,
                  .max_send_sge = 1,
                  .max_recv_sge = 1,
                  .max_inline_data = inline_bytes};
    queue_ = ibv_create_qp(domain_, &wanted);
    // The provider writes back what it has granted.
    inline_bytes_ = std::min(inline_bytes, wanted.cap.max_inline_data);
    if (queue_) return 0;
  }
  return last_error();
}

int QueuePair::connect(const Path& path, uint32_t first_packet) noexcept {
  ibv_qp_attr state{};
  state.qp_state = IBV_QPS_RTR;
  state.path_mtu = static_cast<ibv_mtu>(std::bit_width(path.mtu_bytes / 256));
  state.dest_qp_num = path.number;
  state.rq_psn = path.first_packet;
  state.ah_attr.port_num = port_;
  state.ah_attr.dlid = path.lid;
  state.ah_attr.sl = path.service_level;
  if (!path.lid || path.needs_grh) {
    state.ah_attr.is_global = 1;
    state.ah_attr.grh.sgid_index = gid_index_;
    state.ah_attr.grh.traffic_class = path.traffic_class;
    state.ah_attr.grh.hop_limit = kHopLimit;
    std::memcpy(state.ah_attr.grh.dgid.raw, path.gid, sizeof(path.gid));
  }
  const int to_receive = IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN |
                         IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;
  if (const int cause = as_errno(ibv_modify_qp(queue_, &state, to_receive))) return cause;

  state.qp_state = IBV_QPS_RTS;
  state.sq_psn = first_packet;
  state.timeout = kAckTimeoutPower;
  state.retry_cnt = kRetries;
  state.rnr_retry = 0;  // We write only to receives that the peer has said are there.
  const int to_send = IBV_QP_STATE | IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT |
                      IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC;
  return as_errno(ibv_modify_qp(queue_, &state, to_send));
}

void QueuePair::stop() noexcept {
  if (queue_ && !origin_.is_inherited()) ibv_destroy_qp(std::exchange(queue_, nullptr));
}

void QueuePair::close() noexcept {
  if (origin_.is_inherited()) return;  // A forked child would destroy its parent's objects.
  stop();
  channel_fd_.release();
  if (completions_) ibv_destroy_cq(std::exchange(completions_, nullptr));
  if (channel_) ibv_destroy_comp_channel(std::exchange(channel_, nullptr));
  if (domain_) ibv_dealloc_pd(std::exchange(domain_, nullptr));
}

int QueuePair::write(ibv_sge source, uint64_t address, uint32_t key, uint32_t immediate) noexcept {
  ibv_send_wr request{};
  request.opcode = IBV_WR_RDMA_WRITE_WITH_IMM;
  request.imm_data = htobe32(immediate);
  request.wr.rdma.remote_addr = address;
  request.wr.rdma.rkey = key;
  if (source.length) {
    request.sg_list = &source;
    request.num_sge = 1;
  }
  // The bytes then go to the device with the request, which saves it fetching them.
  if (source.length && source.length <= inline_bytes_) {
    request.send_flags = IBV_SEND_INLINE;
    if (!post(request)) return 0;
    // Some providers, such as erdma, grant any size and refuse what is too long only now.
    inline_bytes_ = source.length - 1;
    request.send_flags = 0;
  }
  return post(request);
}

int QueuePair::drain() noexcept {
  ibv_send_wr request{};
  request.opcode = IBV_WR_RDMA_WRITE;  // A write with no immediate needs no receive.
  request.send_flags = IBV_SEND_SIGNALED;
  return post(request);
}

int QueuePair::post(ibv_send_wr& request) noexcept {
  request.wr_id = posted_ + 1;
  if (request.wr_id % kSignalEvery == 0) request.send_flags |= IBV_SEND_SIGNALED;
  ibv_send_wr* refused;
  const int cause = as_errno(ibv_post_send(queue_, &request, &refused));
  if (!cause) ++posted_;
  return cause;
}

int QueuePair::post_receives(uint32_t count) noexcept {
  ibv_recv_wr requests[kReceives];
  for (uint32_t i = 0; i < count; ++i) {
    requests[i] = {};
    if (i) requests[i - 1].next = &requests[i];
  }
  ibv_recv_wr* refused;
  return count ? as_errno(ibv_post_recv(queue_, requests, &refused)) : 0;
}

int QueuePair::poll(ibv_wc* completions, int count) noexcept {
  const int found = ibv_poll_cq(completions_, count, completions);
  for (int i = 0; i < found; ++i) {
    if (completions[i].wr_id) completed_ = completions[i].wr_id;  // A receive's id is 0.
  }
  return found;
}

int QueuePair::arm() noexcept {
  return std::exchange(armed_, true) ? 0 : as_errno(ibv_req_notify_cq(completions_, 0));
}

bool QueuePair::take_event() noexcept {
  ibv_cq* source;
  void* unused;
  if (!armed_ || ibv_get_cq_event(channel_, &source, &unused)) return false;
  ibv_ack_cq_events(source, 1);  // ibv_destroy_cq waits until every event is acknowledged.
  armed_ = false;
  return true;
}

}  // namespace stepwire
