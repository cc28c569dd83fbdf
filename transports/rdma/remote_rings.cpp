#include "remote_rings.hpp"

#include <endian.h>

#include <algorithm>
#include <cerrno>
#include <cstring>

namespace stepwire {
namespace {

// An immediate returns receives in its top 8 bits, and bytes in the rest.
constexpr int kByteCreditBits = 24;
// A long write goes in pieces, so that the device sends one while we copy the next.
constexpr size_t kPieceBytes = size_t{64} << 10;
// Bytes that wrap take two writes, and one more is kept for credits.
constexpr uint32_t kWritesNeeded = 3;
constexpr int kPollBatch = 32;

// Calls visit(part, offset, size) for up to `limit` bytes of `parts`. Returns how many there were.
template <typename Visit>
size_t for_each_part(const iovec* parts, int count, size_t limit, Visit visit) noexcept {
  size_t done = 0;
  for (int i = 0; i < count; ++i) {
    const size_t size = std::min(parts[i].iov_len, limit - done);
    if (size) visit(parts[i].iov_base, done, size);
    done += size;
  }
  return done;
}

// Only this thread uses the cursors.
void move_on(std::atomic<uint64_t>& cursor, uint64_t count) noexcept {
  cursor.store(cursor.load(std::memory_order_relaxed) + count, std::memory_order_relaxed);
}

}  // namespace

int RemoteRings::pin(size_t ring_bytes) noexcept {
  const int writable = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE;
  int cause = outgoing_.pin(queue.domain(), ring_bytes, IBV_ACCESS_LOCAL_WRITE);
  if (!cause) cause = incoming_.pin(queue.domain(), ring_bytes, writable);
  if (cause) {
    outgoing_.release();
    incoming_.release();
    return cause;
  }
  ring_bytes_ = ring_bytes;
  writer_.attach(&outgoing_cursors_, outgoing_.data(), ring_bytes);
  reader_.attach(&incoming_cursors_, incoming_.data(), ring_bytes);
  return 0;
}

void RemoteRings::aim(uint64_t address, uint32_t key) noexcept {
  peer_address_ = address;
  peer_key_ = key;
}

ssize_t RemoteRings::read(const iovec* parts, int count) noexcept {
  const bool seen_all = poll();
  const size_t available = reader_.available();
  const size_t size = for_each_part(parts, count, available, [&](void* part, size_t at, size_t n) {
    std::memcpy(part, reader_.cursor() + at, n);
  });
  if (size) reader_.consume(size);
  owed_bytes_ += size;
  return_credits();
  return available || !seen_all ? static_cast<ssize_t>(size) : -ended_;
}

ssize_t RemoteRings::write(const iovec* parts, int count) noexcept {
  const size_t limit = std::min(room(kPieceBytes), kPieceBytes);
  const size_t size = for_each_part(parts, count, limit, [&](void* part, size_t at, size_t n) {
    std::memcpy(writer_.cursor() + at, part, n);
  });
  publish(size);
  return size ? static_cast<ssize_t>(size) : -ended_;
}

char* RemoteRings::reserve(size_t size) noexcept {
  return size <= ring_bytes_ && room(size) >= size ? writer_.cursor() : nullptr;
}

void RemoteRings::publish(size_t size) noexcept {
  const size_t before_wrap = outgoing_.data() + ring_bytes_ - writer_.cursor();
  if (size) post(std::min(size, before_wrap));
  if (size > before_wrap) post(size - before_wrap);
}

// Bytes are taken only if they can be posted at once: a client has no thread to post them later.
size_t RemoteRings::room(size_t wanted) noexcept {
  const auto known = [&] {
    const bool can_post = std::min(peer_receives_, queue.free_slots()) >= kWritesNeeded;
    return can_post && !ended_ ? writer_.room(wanted) : 0;
  };
  if (known() < wanted) {
    poll();
    return_credits();
  }
  return known();
}

bool RemoteRings::prepare_sleep(bool writing) noexcept {
  if (!listen()) return false;
  return_credits();
  const bool can_write = writing && room(1);
  return !can_write && !reader_.available() && !ended_;
}

bool RemoteRings::listen() noexcept {
  end(queue.arm());
  return poll();
}

bool RemoteRings::has_delivered() noexcept {
  while (!listen() && !ended_) {
  }
  if (!draining_ && !ended_ && queue.free_slots()) {
    draining_ = true;
    end(queue.drain());
  }
  return ended_ || queue.is_drained();
}

bool RemoteRings::is_possible(const RingControl& cursors) const noexcept {
  return cursors.written - cursors.consumed <= ring_bytes_;
}

// False if completions may be left.
bool RemoteRings::poll() noexcept {
  ibv_wc completions[kPollBatch];
  const int count = queue.poll(completions, kPollBatch);
  if (count < 0) end(EIO);
  const uint32_t owed_before = owed_receives_;
  for (int i = 0; i < count; ++i) take(completions[i]);
  // A peer that has no credit left cannot write, so this bounds the work that one can cause.
  if (owed_receives_ > QueuePair::kReceives) end(EPROTO);
  if (!ended_) end(queue.post_receives(owed_receives_ - owed_before));
  return count < kPollBatch;
}

void RemoteRings::take(const ibv_wc& completion) noexcept {
  if (completion.status != IBV_WC_SUCCESS) {
    return end(completion.status == IBV_WC_RETRY_EXC_ERR ? ETIMEDOUT : ECONNABORTED);
  }
  if (!(completion.opcode & IBV_WC_RECV)) return;
  if (completion.opcode != IBV_WC_RECV_RDMA_WITH_IMM) return end(EPROTO);
  const uint32_t credits = be32toh(completion.imm_data);
  heard_ = true;
  ++owed_receives_;
  peer_receives_ += credits >> kByteCreditBits;
  move_on(outgoing_cursors_.consumed, credits & ((1u << kByteCreditBits) - 1));
  move_on(incoming_cursors_.written, completion.byte_len);
  if (peer_receives_ > QueuePair::kReceives || !is_possible(outgoing_cursors_) ||
      !is_possible(incoming_cursors_)) {
    end(EPROTO);
  }
}

// Credits ride on data. They get a write of their own only when the peer may be running short.
void RemoteRings::return_credits() noexcept {
  if (owed_bytes_ < ring_bytes_ / 4 && owed_receives_ < QueuePair::kReceives / 2) return;
  // The last receive must return one, or both sides could be left with none.
  if (peer_receives_ > (owed_receives_ ? 0 : 1) && queue.free_slots()) post(0);
}

void RemoteRings::post(size_t size) noexcept {
  if (ended_) return;
  ibv_sge source{};
  uint64_t address = peer_address_;
  if (size) {
    source = {reinterpret_cast<uintptr_t>(writer_.cursor()), static_cast<uint32_t>(size),
              outgoing_.region().lkey};
    address += writer_.cursor() - outgoing_.data();
    writer_.publish(size);
  }
  end(queue.write(source, address, peer_key_, owed_receives_ << kByteCreditBits | owed_bytes_));
  --peer_receives_;
  owed_receives_ = owed_bytes_ = 0;
}

void RemoteRings::close() noexcept {
  queue.stop();
  outgoing_.release();
  incoming_.release();
  queue.close();
}

void RemoteRings::abandon() noexcept {
  outgoing_.abandon();
  incoming_.abandon();
  queue.abandon();
}

}  // namespace stepwire
