#include "transports/messages/message_link.hpp"

#include <cerrno>
#include <climits>

#include "base/spinner.hpp"
#include "transports/stream/buffers.hpp"
#include "transports/stream/ops.hpp"

namespace stepwire {
namespace {

// A ring does not show that its peer has died, so one that never sleeps asks its socket this often.
constexpr int64_t kLookForTheEndNs = kMillisecondNs;
// A sleep is no longer than this, since an RDMA device that dies need not wake anybody.
constexpr int64_t kSleepNsMax = 250 * kMillisecondNs;
// A message up to this size is copied into the stream with its header, in one piece.
constexpr size_t kCopiedBytesMax = 16 << 10;
constexpr size_t kReadAheadBytesMax = 1 << 10;

}  // namespace

MessageLink::MessageLink(std::unique_ptr<Link> link, uint32_t message_bytes_max)
    : link_(std::move(link)), message_bytes_max_(message_bytes_max) {}

MessageLink::Lock MessageLink::lock_open() {
  origin.check("connection");  // A thread that the child lacks may hold the mutex.
  Lock lock(mutex_);
  if (closed_) throw ended();
  return lock;
}

Error MessageLink::ended() const {
  if (closed_)
    return {STEPWIRE_CLOSED, {"this connection has been closed; dial again for a new one"}};
  if (fault_.status) return fault_;
  if (link_->failure == ENOMEM)
    return {STEPWIRE_OUT_OF_MEMORY,
            {"there was no memory to keep a message, so the connection is lost"}};
  return {STEPWIRE_CLOSED,
          {"the peer has closed the connection, or has gone (",
           link_->stream->explain(link_->failure), ")"}};
}

// A loop that watches fd() learns of the end too, whichever call has found it.
Error MessageLink::ended_for_all() {
  show_ready(true);
  return ended();
}

uint64_t MessageLink::post(const iovec* buffers, size_t count) {
  const Lock lock = lock_open();
  size_t size = 0;
  for (size_t i = 0; i < count; ++i) {
    if (__builtin_add_overflow(size, buffers[i].iov_len, &size)) size = SIZE_MAX;
  }
  check_can_post(size);
  const Frame frame{static_cast<uint32_t>(size), kMessageOp, 0, 0, 0, 0};
  if (size > kCopiedBytesMax) {
    link_->post_borrowed(frame, nullptr, buffers, count);
  } else if (char* const room = link_->claim(size)) {
    gather_bytes(buffers, size, room);
    link_->post(frame);
  }
  return count_posted(size);
}

void MessageLink::check_can_post(size_t size) {
  if (claim_ != Claim::kNone) {
    throw Error(STEPWIRE_UNSUPPORTED,
                {"a message is being written in place on this connection; send that one first"});
  }
  if (size > message_bytes_max_) {
    throw Error(
        STEPWIRE_LIMIT_EXCEEDED,
        {"a message of ", grouped(size), " bytes is over the listener's limit message_bytes of ",
         grouped(message_bytes_max_), ", and was not sent; split it, or raise that limit"});
  }
  look_for_the_end(coarse_now_ns());
  flush();
  if (link_->failure) throw ended_for_all();
  if (link_->unsent_bytes() > message_bytes_max_) {
    if (watch_) update_watch();
    throw Error(STEPWIRE_LIMIT_EXCEEDED,
                {"the peer has yet to take ", grouped(link_->unsent_bytes()),
                 " bytes of earlier messages, so this one was not sent; flush first, or close the "
                 "connection"});
  }
}

char* MessageLink::claim(size_t size, const Deadline& deadline) {
  Lock lock = lock_open();
  check_can_post(size);
  claimed_bytes_ = size;
  Stream& stream = *link_->stream;
  // A caller that cannot wait has its message kept for later, as by post().
  const auto has_room = [&] {
    return !link_->unsent_bytes() && stream.reserve(kFrameBytes + size);
  };
  if (kFrameBytes + size > stream.reserved_bytes_max() || (!has_room() && now_ns() >= deadline)) {
    link_->stop_borrowing();  // The message before may still be in this buffer.
    if (!claimed_.reserve(size)) throw std::bad_alloc();
    claim_ = Claim::kInBuffer;
    return claimed_.data();
  }
  claim_ = Claim::kWaiting;
  if (asleep_ && !sleeper_writes_) wakeup_.set();
  Error failure;
  bool is_ready = false;
  const bool is_open = attempt(&failure, [&] { is_ready = wait(lock, deadline, has_room); });
  claim_ = is_ready && is_open ? Claim::kInStream : Claim::kNone;
  if (!is_open) throw failure;
  if (!is_ready) return nullptr;
  stream.keep_mapped();
  return link_->claim(size);
}

uint64_t MessageLink::post_claimed(bool is_wanted) {
  const Lock lock = lock_open();
  if (claim_ != Claim::kInStream && claim_ != Claim::kInBuffer)
    throw Error(STEPWIRE_BAD_ARGUMENT, {"no message has been claimed on this connection"});
  const bool is_in_stream = std::exchange(claim_, Claim::kNone) == Claim::kInStream;
  if (!is_wanted) return 0;
  const Frame frame{static_cast<uint32_t>(claimed_bytes_), kMessageOp, 0, 0, 0, 0};
  if (const iovec body{claimed_.data(), claimed_bytes_}; is_in_stream) {
    link_->post(frame);
  } else {
    link_->post_borrowed(frame, nullptr, &body, 1);
  }
  return count_posted(claimed_bytes_);
}

uint64_t MessageLink::count_posted(size_t size) {
  if (link_->failure) throw ended_for_all();
  posted_bytes_ += kFrameBytes + size;
  sent_bytes_ = posted_bytes_ - link_->unsent_bytes();
  if (link_->unsent_bytes()) return posted_bytes_;
  if (watch_) update_watch();
  return 0;
}

bool MessageLink::wait_until_sent(uint64_t end, const Deadline& deadline) {
  if (!end) return true;
  Lock lock = lock_open();
  return wait(lock, deadline, [&] { return sent_bytes_ >= end; });
}

void MessageLink::stop_borrowing() {
  if (origin.is_inherited()) return;
  const Lock lock(mutex_);
  link_->stop_borrowing();
}

uint64_t MessageLink::posted_bytes() {
  const Lock lock = lock_open();
  return posted_bytes_;
}

int64_t MessageLink::wait_for_message(const Deadline& deadline, bool in_place) {
  Lock lock = lock_open();
  link_->stream->give_back();
  // Reading ahead only pays where it saves a system call, or a small message's second read.
  const bool alone =
      link_->stream->in_memory && (in_place || link_->frame.length > kReadAheadBytesMax);
  if (!link_->in_frame && !wait(lock, deadline, [&] { return link_->receive_header(alone); }))
    return -1;
  check_frame();
  return link_->frame.length;
}

void MessageLink::check_frame() {
  const Frame& frame = link_->frame;
  if (frame.op == kMessageOp && !frame.status && frame.length <= message_bytes_max_) return;
  fault_ = {STEPWIRE_BAD_FRAME,
            {"the peer sent a frame of ", grouped(frame.length), " bytes with operation ", frame.op,
             ", which is not a message of up to ", grouped(message_bytes_max_),
             " bytes; close the connection"}};
  link_->failure = EPROTO;
  throw fault_;
}

bool MessageLink::receive_into(char* message, const Deadline& deadline) {
  Lock lock = lock_open();
  watch_is_stale_ = true;
  return wait(lock, deadline, [&] { return link_->receive_body(message); });
}

const char* MessageLink::borrow() {
  const Lock lock = lock_open();
  const char* const message = link_->lend_body();
  if (!message) return nullptr;
  link_->stream->keep_mapped();
  watch_is_stale_ = true;
  if (watch_) update_watch();
  return message;
}

template <class Done>
bool MessageLink::wait(Lock& lock, const Deadline& deadline, Done done) {
  // Each thread learns for itself how long spinning pays.
  thread_local Spinner spinner;
  bool is_done = false;
  for (bool is_last_try = false, has_waited = false;; has_waited = true) {
    if (closed_) throw ended();
    const uint64_t before = link_->moved_bytes;
    flush();
    is_done = done();
    const bool progressed = link_->moved_bytes != before;
    watch_is_stale_ |= !is_done;
    if (progressed && followers_) changed_.notify_all();
    if (has_waited && (is_done || progressed)) spinner.found_work(now_ns());
    if (is_done) break;
    if (link_->failure && !progressed) throw ended_for_all();
    if (is_last_try) break;
    const int64_t now = now_ns();
    if (now >= deadline) {
      look_for_the_end(now);
      is_last_try = true;
    } else if (!progressed) {
      lock.unlock();
      const bool is_spinning = spinner.spin(now);
      lock.lock();
      if (is_spinning || closed_ || link_->moved_bytes != before) continue;
      if (!sleep(lock, deadline) && stops_for_signals) break;
    }
  }
  if (watch_) update_watch();
  return is_done;
}

void MessageLink::flush() {
  const size_t before = link_->unsent_bytes();
  if (!before) return;
  link_->flush();
  sent_bytes_ += before - link_->unsent_bytes();
  // The sleeper may be waiting for these very bytes, or must now wait for room as well.
  if (asleep_ && (!sleeper_writes_ || link_->unsent_bytes() != before)) wakeup_.set();
  watch_is_stale_ |= link_->unsent_bytes() || (watch_ && watch_->events != POLLIN);
}

bool MessageLink::sleep(Lock& lock, int64_t deadline) {
  deadline = std::min(deadline, now_ns() + kSleepNsMax);
  if (asleep_) {
    ++followers_;
    changed_.wait_for(lock, std::chrono::nanoseconds(deadline - now_ns()));
    --followers_;
    return true;
  }
  Stream& stream = *link_->stream;
  sleeper_writes_ = link_->unsent_bytes() || claim_ == Claim::kWaiting;
  watch_is_stale_ = true;  // Waking withdraws what the host's own sleep had asked of the stream.
  pollfd polled[] = {{stream.fd(), static_cast<short>(stream.prepare_sleep(sleeper_writes_)), 0},
                     {wakeup_.fd(), POLLIN, 0}};
  // A sender cannot sleep while the peer's messages lie unread, and the peer may be waiting to send
  // too. So the sender keeps them, up to a limit, beyond which it can only look now and then.
  if (sleeper_writes_ && (!polled[0].events || woke_for_input_)) {
    woke_for_input_ = false;
    if (link_->read_early(message_bytes_max_)) {
      stream.wake(false);
      changed_.notify_all();
      return true;
    }
    polled[0].fd = -1;
    deadline = std::min(deadline, now_ns() + kMillisecondNs);
  } else if (!polled[0].events) {
    return true;
  }
  show_ready(link_->has_input());
  asleep_ = true;
  lock.unlock();
  errno = 0;
  const bool is_signal = !poll_until(polled, std::size(polled), deadline) && errno == EINTR;
  lock.lock();
  asleep_ = false;
  watch_is_stale_ = true;
  if (polled[1].revents) wakeup_.clear();
  woke_for_input_ = !stream.in_memory && polled[0].revents & POLLIN;
  stream.wake(polled[0].revents || polled[0].fd < 0);
  changed_.notify_all();
  return !is_signal;
}

void MessageLink::look_for_the_end(int64_t now) {
  if (asleep_ || !link_->stream->in_memory || now - looked_at_ < kLookForTheEndNs) return;
  looked_at_ = now;
  link_->stream->wake(true);
  watch_is_stale_ = true;
  // An empty write fails if the stream has ended. What has come can still be received.
  if (const ssize_t result = link_->stream->write(nullptr, 0); result < 0) link_->failure = -result;
}

int MessageLink::fd() {
  const Lock lock = lock_open();
  if (!watch_) {
    auto watch = std::make_unique<Watch>();
    watch->epoll.add(watch->ready.fd(), POLLIN);
    watch->epoll.add(link_->stream->fd(), watch->events);
    watch_ = std::move(watch);
    watch_is_stale_ = true;
    update_watch();
  }
  return watch_->epoll.fd();
}

// Leaves the stream as a sleeper would, since the host may sleep on fd() after any call.
void MessageLink::update_watch() {
  if (!watch_is_stale_) return;
  if (asleep_) return wakeup_.set();  // The sleeper does this, before it sleeps again or returns.
  watch_is_stale_ = false;
  if (!link_->has_input()) link_->stream->wake(true);
  const int events = link_->in_frame && !link_->frame.length ? 0 : link_->prepare_sleep();
  show_ready(!events);
  if (events && std::exchange(watch_->events, events) != events)
    watch_->epoll.modify(link_->stream->fd(), events);
}

void MessageLink::show_ready(bool is_ready) noexcept {
  if (!watch_ || std::exchange(watch_->is_ready, is_ready) == is_ready) return;
  is_ready ? watch_->ready.set() : watch_->ready.clear();
}

bool MessageLink::close(int64_t deadline, bool is_final) {
  if (origin.is_inherited()) return true;
  const auto goes_on_later = [&] { return !is_final && now_ns() >= deadline; };
  Error ignored;  // Whatever keeps the last messages from leaving, the connection still closes.
  attempt(&ignored, [&] {
    while (!wait_until_sent(posted_bytes(), deadline) && now_ns() < deadline) {
    }
  });
  if (goes_on_later()) return false;
  Lock lock(mutex_);
  if (!std::exchange(closed_, true)) wakeup_.set();
  changed_.notify_all();
  changed_.wait(lock, [&] { return !asleep_; });
  if (stream_closed_) return true;
  watch_.reset();
  wakeup_.close();
  link_->linger(deadline);
  link_->stream->drain(deadline);
  if (goes_on_later()) return false;
  link_->stream->close();
  stream_closed_ = true;
  return true;
}

Error MessageLink::not_sent(double seconds) {
  const Lock lock(mutex_);
  return {STEPWIRE_TIMEOUT,
          {"the peer has not taken the last ", grouped(link_->unsent_bytes()), " bytes within ",
           seconds,
           " s; it may be stopped, or not receiving. They still go out during later calls, so "
           "flush, and do not send them again"}};
}

Error MessageLink::not_received(double seconds) {
  return {STEPWIRE_TIMEOUT,
          {"no whole message has come within ", seconds,
           " s; the peer is still connected, so receive again, or close the connection"}};
}

}  // namespace stepwire
