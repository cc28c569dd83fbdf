#include "transports/shm/stream.hpp"

#include <fcntl.h>
#include <poll.h>
#include <sys/socket.h>
#include <sys/stat.h>

#include <bit>
#include <cerrno>

#include "ring/area.hpp"
#include "transports/stream/buffers.hpp"

namespace stepwire {
namespace {

// A long write is published in pieces, so that the reader copies one while we copy the next.
constexpr size_t kShmPieceBytes = 64 << 10;

// A message of a few bytes that can carry one descriptor.
struct DescriptorMessage : msghdr {
  explicit DescriptorMessage(size_t size) noexcept : msghdr{}, buffer{bytes, size} {
    msg_iov = &buffer;
    msg_iovlen = 1;
    msg_control = control;
    msg_controllen = CMSG_LEN(sizeof(int));  // With any more room, a peer could send a second one.
  }

  ssize_t send(int socket, int descriptor) noexcept {
    cmsghdr* const header = CMSG_FIRSTHDR(this);
    header->cmsg_len = CMSG_LEN(sizeof descriptor);
    header->cmsg_level = SOL_SOCKET;
    header->cmsg_type = SCM_RIGHTS;
    std::memcpy(CMSG_DATA(header), &descriptor, sizeof descriptor);
    return sendmsg(socket, this, MSG_DONTWAIT | MSG_NOSIGNAL);
  }
  // Sets `*descriptor` only if one has come.
  ssize_t receive(int socket, Descriptor* descriptor) {
    const ssize_t result = recvmsg(socket, this, MSG_DONTWAIT | MSG_CMSG_CLOEXEC);
    const cmsghdr* const header = result > 0 ? CMSG_FIRSTHDR(this) : nullptr;
    if (header && header->cmsg_type == SCM_RIGHTS && header->cmsg_len == CMSG_LEN(sizeof(int))) {
      int received;
      std::memcpy(&received, CMSG_DATA(header), sizeof received);
      Error ignored;
      attempt(&ignored, [&] { *descriptor = Descriptor(received); });
    }
    return result;
  }

  char bytes[64] = {};
  iovec buffer;
  alignas(cmsghdr) char control[CMSG_SPACE(sizeof(int))] = {};
};

}  // namespace

ShmStream::ShmStream(Descriptor connected, bool catch_sigbus) noexcept
    : SocketStream(std::move(connected)), catch_sigbus_(catch_sigbus) {
  in_memory = can_offer_area = true;
}

void ShmStream::send_segment(int segment) {
  checked(DescriptorMessage(1).send(fd(), segment));
  map(segment, false);
}

void ShmStream::receive_segment() {
  Descriptor segment;
  const ssize_t result = DescriptorMessage(1).receive(fd(), &segment);
  if (result < 0 && (errno == EAGAIN || errno == EINTR)) return;
  if (!segment) {
    ended_ = result < 0 ? errno : EPROTO;
    return;
  }
  Error failure;
  if (!attempt(&failure, [&] { map(segment.get(), true); })) {
    ended_ = failure.cause ? failure.cause : ENOMEM;
  }
}

void ShmStream::map(int segment, bool is_server) {
  struct stat file;
  checked(fstat(segment, &file));
  const size_t ring_bytes = std::max<off_t>(file.st_size - RingSegment::kControlBytes, 0) / 2;
  if (ring_bytes < kRingBytesMin || ring_bytes > kRingBytesMax ||
      !std::has_single_bit(ring_bytes)) {
    throw os_error(EPROTO, {"a shared segment cannot have ", file.st_size, " bytes"});
  }
  // A peer may have sent a segment with holes, where a full /dev/shm would be a SIGBUS later.
  if (const int cause = reserve_pages(segment, file.st_size)) throw os_error(cause);
  if (!segment_.map(segment, ring_bytes, is_server)) {
    const Error cause = os_error(errno);
    throw os_error(cause.cause, {"cannot map the shared segment: ", cause.message});
  }
  if (catch_sigbus_ && !guard_.cover(segment_.base(), segment_.bytes())) {
    segment_.unmap();
    throw os_error(ENOMEM);
  }
}

void ShmStream::ring_doorbell() {
  // If the socket is full, the peer has been woken already. If the peer has gone, wake() finds out.
  send(fd(), "", 1, MSG_DONTWAIT | MSG_NOSIGNAL);
}

ssize_t ShmStream::read(const iovec* buffers, int count) {
  if (!segment_.mapped() && !ended_) receive_segment();
  if (!segment_.mapped()) return -ended_;
  const size_t wanted = total_bytes(buffers, count);
  const size_t available = segment_.reader.available(std::max<size_t>(wanted, 1));
  if (!available) return segment_.reader.corrupt() ? -EPROTO : -ended_;
  const size_t size = std::min(available, wanted);
  scatter_bytes(segment_.reader.cursor(), size, buffers);
  if (segment_.reader.consume(size)) ring_doorbell();
  return size;
}

ssize_t ShmStream::write(const iovec* buffers, int count) {
  if (ended_ || !segment_.mapped()) return -ended_;
  const size_t wanted = std::min(total_bytes(buffers, count), kShmPieceBytes);
  const size_t size = std::min(wanted, segment_.writer.room(wanted));
  if (!size) return segment_.writer.corrupt() ? -EPROTO : 0;
  gather_bytes(buffers, size, segment_.writer.cursor());
  ShmStream::publish(size);
  return size;
}

char* ShmStream::reserve(size_t size) {
  return segment_.mapped() && segment_.writer.room(size) >= size ? segment_.writer.cursor()
                                                                 : nullptr;
}

void ShmStream::publish(size_t size) {
  if (segment_.writer.publish(size)) ring_doorbell();
}

size_t ShmStream::reserved_bytes_max() const { return segment_.writer.capacity() / 2; }

const char* ShmStream::lend(size_t size) {
  // With more on loan, a writer that sleeps until half the ring is free would never wake.
  if (!segment_.mapped() || size > reserved_bytes_max() || segment_.reader.available(size) < size)
    return nullptr;
  return segment_.reader.lend(size);
}

void ShmStream::give_back() {
  if (segment_.mapped() && segment_.reader.give_back()) ring_doorbell();
}

bool ShmStream::offer_area(int area) { return DescriptorMessage(1).send(fd(), area) > 0; }

void ShmStream::accept_area() {
  // A peer that keeps ringing must not keep us here.
  for (int tries = 0; tries < 1024 && !offered_ && listen_to_doorbell(); ++tries) {
  }
  const Descriptor file = std::move(offered_);
  Error ignored;  // The client then sends copies.
  if (file && !area) attempt(&ignored, [&] { area = std::make_shared<PeerArea>(file); });
}

int ShmStream::prepare_sleep(bool writing) {
  if (ended_) return 0;
  if (!segment_.mapped()) return POLLIN;
  if (segment_.reader.prepare_sleep() && (!writing || segment_.writer.prepare_sleep()))
    return POLLIN;
  wake(false);
  return 0;
}

void ShmStream::wake(bool signalled) {
  if (!segment_.mapped()) return;
  segment_.reader.wake();
  segment_.writer.wake();
  if (signalled) listen_to_doorbell();
}

bool ShmStream::listen_to_doorbell() {
  const ssize_t result = DescriptorMessage(64).receive(fd(), &offered_);
  if (result == 0 || (result < 0 && errno != EAGAIN && errno != EINTR)) ended_ = ECONNRESET;
  return result > 0;
}

void ShmStream::close() {
  ended_ = ECONNRESET;
  offered_.close();
  area.reset();
  if (!keeps_mapping_) {
    guard_.release();
    segment_.unmap();
  }
  SocketStream::close();
}

}  // namespace stepwire
