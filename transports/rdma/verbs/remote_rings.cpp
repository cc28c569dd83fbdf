#include "transports/rdma/verbs/remote_rings.hpp"

#include <endian.h>

#include <algorithm>
#include <cerrno>

#include "transports/stream/buffers.hpp"

namespace stepwire {
namespace {

// An immediate returns receives in its top 8 bits, and bytes in the rest.
constexpr int kByteCreditBits = 24;
// A long write goes in pieces, so that the device sends one while we copy the next.
constexpr size_t kPieceBytes = size_t{64} << 10;
// A shorter buffer is not worth a write of its own.
constexpr size_t kInPlaceBytesMin = size_t{16} << 10;
// Bytes are cut where they wrap and where a diversion starts. One more write is kept for credits.
constexpr uint32_t kWritesNeeded = 4;
constexpr int kPollBatch = 32;

// Only this thread uses the cursors.
void move_on(std::atomic<uint64_t>& cursor, uint64_t count) noexcept {
  cursor.store(cursor.load(std::memory_order_relaxed) + count, std::memory_order_relaxed);
}

}  // namespace

int RemoteRings::pin(size_t ring_bytes) noexcept {
  // The card may reorder its accesses, because a ring's bytes are read, or used again, only after a
  // completion, which it writes in order. Drivers that do not know the flag ignore it.
  const int local = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_RELAXED_ORDERING;
  int cause = outgoing_.pin(queue.domain(), ring_bytes, local);
  if (!cause) cause = incoming_.pin(queue.domain(), ring_bytes, local | IBV_ACCESS_REMOTE_WRITE);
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

int RemoteRings::pin_area(char* base, size_t bytes) noexcept {
  if (bytes <= area_bytes_) return 0;
  if (!area_regions_.reserve(area_region_count_ + 1, area_region_count_)) return ENOMEM;
  ibv_mr* const region = ibv_reg_mr(queue.domain(), base + area_bytes_, bytes - area_bytes_, 0);
  if (!region) return errno;
  area_regions_[area_region_count_++] = region;
  area_bytes_ = bytes;
  return 0;
}

const ibv_mr* RemoteRings::region_of(const iovec& buffer) const noexcept {
  for (size_t n = 0; buffer.iov_len >= kInPlaceBytesMin && n < area_region_count_; ++n) {
    const ibv_mr* const region = area_regions_[n];
    const size_t at =
        reinterpret_cast<uintptr_t>(buffer.iov_base) - reinterpret_cast<uintptr_t>(region->addr);
    if (at < region->length && buffer.iov_len <= region->length - at) return region;
  }
  return nullptr;
}

void RemoteRings::aim(uint64_t address, uint32_t key) noexcept {
  peer_address_ = address;
  peer_key_ = key;
}

ssize_t RemoteRings::read(const iovec* buffers, int count) noexcept {
  const bool seen_all = poll();
  const size_t available = reader_.available();
  const size_t size = std::min(available, total_bytes(buffers, count));
  scatter_bytes(reader_.cursor(), size, buffers);
  consume(size);
  return available || !seen_all ? static_cast<ssize_t>(size) : -ended_;
}

size_t RemoteRings::skip(size_t size) noexcept {
  poll();
  size = std::min(size, reader_.available());
  consume(size);
  return size;
}

void RemoteRings::consume(size_t size) noexcept {
  if (size) reader_.consume(size);
  owed_bytes_ += size;
  return_credits();
}

void RemoteRings::divert(size_t after, size_t size, uint64_t place, uint64_t offset) noexcept {
  if (!diversions_.add(position() + after, size, place, offset)) end(ENOMEM);
}

bool RemoteRings::close_places(uint64_t owner) noexcept {
  const size_t before = places.count();
  if (places.close(owner)) return places.count() != before;
  end(EIO);
  queue.stop();  // No write arrives without a queue pair, whatever its key.
  return true;
}

ssize_t RemoteRings::write(const iovec* buffers, int count) noexcept {
  size_t size = 0;
  const ibv_mr* region = nullptr;
  for (int n = 0; n < count && !(region = region_of(buffers[n])); ++n) size += buffers[n].iov_len;
  if (region && !size) {
    while (!buffers->iov_len) ++buffers;
    const size_t before_wrap = outgoing_.data() + ring_bytes_ - writer_.cursor();
    size = std::min({room(kPieceBytes), ring_bytes_ / 4, before_wrap, buffers->iov_len});
    if (size) post(size, region, buffers->iov_base);
  } else {
    size = std::min({room(kPieceBytes), kPieceBytes, size});
    size = std::min<uint64_t>(size, diversions_.next(position()).end - position());
    gather_bytes(buffers, size, writer_.cursor());
    publish(size);
  }
  return size ? static_cast<ssize_t>(size) : -ended_;
}

char* RemoteRings::reserve(size_t size) noexcept {
  return size <= ring_bytes_ && room(size) >= size ? writer_.cursor() : nullptr;
}

void RemoteRings::publish(size_t size) noexcept {
  while (size && !ended_) {
    size_t piece = std::min<size_t>(size, outgoing_.data() + ring_bytes_ - writer_.cursor());
    const uint64_t diverted = diversions_.next(position()).start;
    if (position() < diverted) piece = std::min<uint64_t>(piece, diverted - position());
    post(piece);
    size -= piece;
  }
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

// Returns false if completions may be left.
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
    if (!ended_) failed_ = completion;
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

// Credits ride on data, and get a write of their own only when the peer may be running short.
void RemoteRings::return_credits() noexcept {
  if (owed_bytes_ < ring_bytes_ / 4 && owed_receives_ < QueuePair::kReceives / 2) return;
  // The last receive must return one, or both sides could be left with none.
  if (peer_receives_ > (owed_receives_ ? 0 : 1) && queue.free_slots()) post(0);
}

void RemoteRings::post(size_t size, const ibv_mr* region, const void* start) noexcept {
  if (ended_) return;
  ibv_sge source{};
  uint64_t address = peer_address_;
  uint32_t key = peer_key_;
  if (size) {
    source = {reinterpret_cast<uintptr_t>(region ? start : writer_.cursor()),
              static_cast<uint32_t>(size), region ? region->lkey : outgoing_.region().lkey};
    address += writer_.cursor() - outgoing_.data();
    if (const Diversion next = diversions_.next(position()); position() >= next.start) {
      address = next.address + (position() - next.start);
      key = next.key;
    }
    writer_.publish(size);
  }
  end(queue.write(source, address, key, owed_receives_ << kByteCreditBits | owed_bytes_));
  --peer_receives_;
  owed_receives_ = owed_bytes_ = 0;
}

void RemoteRings::close() noexcept {
  queue.stop();
  close_places(OwnPlaces::kEveryone);
  while (area_region_count_ && !origin_.is_inherited())
    ibv_dereg_mr(area_regions_[--area_region_count_]);
  outgoing_.release();
  incoming_.release();
  queue.close();
}

}  // namespace stepwire
