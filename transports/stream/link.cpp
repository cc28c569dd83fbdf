#include "transports/stream/link.hpp"

#include <cerrno>
#include <climits>

#include "os/clock.hpp"
#include "os/polling.hpp"
#include "transports/stream/buffers.hpp"

namespace stepwire {

void check_range(const char* field, uint64_t value, uint64_t low, uint64_t high) {
  if (value >= low && value <= high) return;
  throw Error(STEPWIRE_BAD_FRAME, {"the peer's `", field, "` is ", grouped(value),
                                   ", and must be from ", grouped(low), " to ", grouped(high)});
}

size_t Link::count_moved(ssize_t result) noexcept {
  if (result < 0) {
    failure = -result;
    return 0;
  }
  moved_bytes += result;
  return result;
}

size_t Link::read(const iovec* buffers, int count) {
  if (!early_.size()) return count_moved(stream->read(buffers, count));
  const size_t size = std::min(early_.size(), total_bytes(buffers, count));
  scatter_bytes(early_.front(), size, buffers);
  early_.pop(size);
  return count_moved(size);
}

bool Link::read_early(size_t limit) {
  constexpr size_t kPieceBytes = 256 << 10;
  const iovec room{early_.size() < limit ? early_.claim(kPieceBytes) : nullptr, kPieceBytes};
  const size_t size = room.iov_base ? count_moved(stream->read(&room, 1)) : 0;
  early_.push(size);
  return size;
}

bool Link::receive_header(bool alone) {
  if (in_frame) return true;
  if (const size_t have = ahead_end_ - ahead_start_; have < kFrameBytes) {
    if (have) std::memmove(ahead_, ahead_ + ahead_start_, have);
    const iovec room{ahead_ + have, (alone ? kFrameBytes : kLookaheadBytes) - have};
    ahead_start_ = 0;
    ahead_end_ = have + read(&room, 1);
    if (ahead_end_ < kFrameBytes) return false;
  }
  stepwire_decode_frame(ahead_ + ahead_start_, &frame);
  ahead_start_ += kFrameBytes;
  in_frame = true;
  body_read = 0;
  return true;
}

const char* Link::lend_body() {
  if (body_read || ahead_start_ != ahead_end_ || early_.size()) return nullptr;
  const char* const body = stream->lend(frame.length);
  if (body) {
    moved_bytes += frame.length;
    in_frame = false;
  }
  return body;
}

bool Link::receive_up_to(char* body, size_t end) {
  if (!body) return discard_up_to(end);
  iovec buffers[2] = {{body + body_read, end - body_read}};
  iovec* next = buffers;
  return receive_into(&next, buffers + 1);
}

bool Link::receive_into(iovec** next, iovec* end) {
  // Notes that the buffers have taken up to `size` more bytes, and returns how many they did.
  const auto advance = [&](size_t size, const char* source) {
    size_t done = 0;
    for (; *next != end; ++*next) {
      iovec& buffer = **next;
      const size_t taken = std::min(size - done, buffer.iov_len);
      if (source && taken) std::memcpy(buffer.iov_base, source + done, taken);
      buffer = {static_cast<char*>(buffer.iov_base) + taken, buffer.iov_len - taken};
      done += taken;
      if (buffer.iov_len) break;
    }
    body_read += done;
    return done;
  };
  ahead_start_ += advance(ahead_end_ - ahead_start_, ahead_ + ahead_start_);
  while (*next != end) {
    // What follows a long body is often another, which should go straight to its place too.
    *end = {ahead_, kFrameBytes};
    const size_t got = read(*next, std::min<size_t>(end - *next + 1, IOV_MAX));
    if (!got) return false;
    ahead_start_ = 0;
    ahead_end_ = got - advance(got, nullptr);
  }
  in_frame = body_read < frame.length;
  return !in_frame;
}

bool Link::discard_up_to(size_t end) {
  while (true) {
    const size_t taken = std::min(end - body_read, ahead_end_ - ahead_start_);
    ahead_start_ += taken;
    body_read += taken;
    if (body_read == end) {
      in_frame = end < frame.length;
      return !in_frame;
    }
    if (const size_t skipped = early_.size() ? 0 : stream->skip(end - body_read)) {
      body_read += count_moved(skipped);
      continue;
    }
    const iovec room{ahead_, kLookaheadBytes};
    ahead_start_ = 0;
    if (!(ahead_end_ = read(&room, 1))) return false;
  }
}

char* Link::claim_in_outbox(size_t size) noexcept {
  char* const room = outbox_.claim(size);
  if (!room) failure = ENOMEM;
  return room;
}

char* Link::claim(size_t length) {
  stop_borrowing();
  claimed_ = outbox_.size() || !may_write() ? nullptr : stream->reserve(kFrameBytes + length);
  claimed_in_place_ = claimed_;
  if (!claimed_) claimed_ = claim_in_outbox(kFrameBytes + length);
  return claimed_ ? claimed_ + kFrameBytes : nullptr;
}

void Link::post(const Frame& frame) {
  const size_t size = kFrameBytes + frame.length;
  stepwire_encode_frame(&frame, claimed_);
  if (!claimed_in_place_) return outbox_.push(size);
  stream->publish(size);
  moved_bytes += size;
}

void Link::post_diverted(const Frame& frame, uint64_t place, uint64_t offset) {
  stream->divert(outbox_.size() + kFrameBytes, frame.length, place, offset);
  post(frame);
}

void Link::post_copy(const Frame& frame, const char* body) {
  char* const room = claim(frame.length);
  if (!room) return;
  if (frame.length) std::memcpy(room, body, frame.length);
  post(frame);
}

void Link::post_borrowed(Frame frame, const Header* header, const iovec* buffers, size_t count) {
  const size_t prefix = header ? kHeaderBytes : 0;
  stop_borrowing();
  char* const room = claim_in_outbox(kFrameBytes + prefix);
  if (!room || !borrowed_.reserve(1 + count)) {
    failure = ENOMEM;
    return;
  }
  next_borrowed_ = end_borrowed_ = 1;
  for (size_t i = 0; i < count; ++i) {
    if (buffers[i].iov_len) borrowed_[end_borrowed_++] = buffers[i];
    borrowed_bytes_ += buffers[i].iov_len;
  }
  frame.length = prefix + borrowed_bytes_;
  stepwire_encode_frame(&frame, room);
  if (header) stepwire_encode_header(header, room + kFrameBytes);
  outbox_.push(kFrameBytes + prefix);
}

void Link::stop_borrowing() noexcept {
  if (!borrowed_bytes_) return;
  if (char* const room = failure ? nullptr : claim_in_outbox(borrowed_bytes_)) {
    gather_bytes(&borrowed_[next_borrowed_], borrowed_bytes_, room);
    outbox_.push(borrowed_bytes_);
  }
  borrowed_bytes_ = 0;
}

bool Link::write_unsent() {
  if (!may_write()) return false;
  while (unsent_bytes() && !failure) {
    iovec alone;
    iovec* const first = borrowed_bytes_ ? &borrowed_[next_borrowed_ - 1] : &alone;
    const size_t count = 1 + (borrowed_bytes_ ? end_borrowed_ - next_borrowed_ : 0);
    *first = {outbox_.front(), outbox_.size()};
    size_t sent = count_moved(stream->write(first, std::min<size_t>(count, IOV_MAX)));
    if (!sent) return false;
    const size_t from_outbox = std::min(sent, outbox_.size());
    outbox_.pop(from_outbox);
    borrowed_bytes_ -= sent -= from_outbox;
    while (sent) {
      iovec& buffer = borrowed_[next_borrowed_];
      const size_t taken = std::min(sent, buffer.iov_len);
      buffer = {static_cast<char*>(buffer.iov_base) + taken, buffer.iov_len - taken};
      if (!buffer.iov_len) ++next_borrowed_;
      sent -= taken;
    }
  }
  return !failure;
}

bool Link::has_input() const noexcept {
  const size_t ahead = ahead_end_ - ahead_start_;
  return ahead >= kFrameBytes || (ahead && in_frame) || early_.size();
}

int Link::prepare_sleep() {
  return failure || has_input() ? 0 : stream->prepare_sleep(unsent_bytes());
}

void Link::send_short(uint16_t op, std::string_view body, Status status) {
  body = body.substr(0, kShortBodyBytesMax);
  post_copy({static_cast<uint32_t>(body.size()), op, static_cast<uint16_t>(status), 0, 0, 0},
            body.data());
  flush();
}

std::optional<ShortFrame> Link::receive_short() {
  flush();
  if (receive_header()) {
    if (frame.length > kShortBodyBytesMax) {
      throw Error(STEPWIRE_BAD_FRAME, {"the peer does not speak stepwire's protocol"});
    }
    short_body_.resize(frame.length);
    if (receive_body(short_body_.data())) {
      return ShortFrame{frame.op, frame.status, std::exchange(short_body_, {})};
    }
  }
  if (failure) throw os_error(failure, {stream->explain(failure)});
  return std::nullopt;
}

void Link::linger(int64_t deadline) {
  while (!stream->has_delivered() && now_ns() < deadline) {
    stream->wake(poll_until(stream->fd(), POLLIN, deadline));
  }
}

}  // namespace stepwire
