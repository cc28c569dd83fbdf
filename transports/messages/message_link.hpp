#pragma once

#include <condition_variable>
#include <mutex>

#include "os/clock.hpp"
#include "os/polling.hpp"
#include "transports/stream/link.hpp"

namespace stepwire {

// Whole messages over a link, with calls that wait until a deadline. Any thread may send, and one
// at a time may receive. Calls throw STEPWIRE_CLOSED once the connection is over.
//
// Waiters spin for a while, and then one of them sleeps on the stream while the rest wait for it.
class MessageLink {
 public:
  static constexpr uint32_t kMessageBytesDefault = 256 << 20;

  MessageLink(std::unique_ptr<Link> link, uint32_t message_bytes_max);

  // A send has three steps. post() borrows the buffers, and returns the place in the stream where
  // the message ends, or 0 if it has left already. Unless wait_until_sent() returns true,
  // stop_borrowing() must follow.
  uint64_t post(const iovec* buffers, size_t count);
  bool wait_until_sent(uint64_t end, const Deadline& deadline);
  void stop_borrowing();
  // Returns the place where the last message that was posted ends.
  uint64_t posted_bytes();

  // A send in place has two steps. claim() gives room for the message, in the stream itself where
  // it can, or null at the deadline. Nothing else may be sent until post_claimed(), which is as
  // post(), and with `is_wanted` false drops the message.
  char* claim(size_t size, const Deadline& deadline);
  uint64_t post_claimed(bool is_wanted);
  bool is_claim_in_stream() const noexcept { return claim_ == Claim::kInStream; }

  // A receive has two steps. The first gives the next message's size, or -1 at the deadline. After
  // the second has returned false, both are repeated with the same buffer.
  int64_t wait_for_message(const Deadline& deadline, bool in_place = false);
  bool receive_into(char* message, const Deadline& deadline);
  // In place of receive_into(), borrow() gives the message where it lies, until the next receive,
  // or null if the message has to be copied.
  const char* borrow();

  // The descriptor is readable while a receive would make progress. Calls cost more with it.
  int fd();

  // Other threads that are waiting throw. Unsent messages get until the deadline to leave.
  // Unless `is_final`, it returns false if they have not, and is to be called again.
  bool close(int64_t deadline, bool is_final = true);

  Error not_sent(double seconds);
  static Error not_received(double seconds);

  const Origin origin;
  // A wait then returns early when a signal cuts its sleep short, so that Python can run the
  // handler.
  bool stops_for_signals = false;

 private:
  using Lock = std::unique_lock<std::mutex>;

  // What a host's own loop sleeps on.
  struct Watch {
    Epoll epoll;
    Event ready;  // The event stands for work that the stream's descriptor would not show.
    bool is_ready = false;
    int events = POLLIN;
  };

  Lock lock_open();
  void check_can_post(size_t size);
  uint64_t count_posted(size_t size);
  template <class Done>
  bool wait(Lock& lock, const Deadline& deadline, Done done);
  void flush();
  // Returns false if a signal has ended the sleep.
  bool sleep(Lock& lock, int64_t deadline);
  void look_for_the_end(int64_t now);
  void check_frame();
  void update_watch();
  void show_ready(bool is_ready) noexcept;
  Error ended() const;
  Error ended_for_all();

  const std::unique_ptr<Link> link_;
  const uint32_t message_bytes_max_;
  std::mutex mutex_;
  std::condition_variable changed_;
  Event wakeup_;  // The event ends the sleep of the one thread that sleeps on the stream.
  std::unique_ptr<Watch> watch_;
  bool watch_is_stale_ = false;
  uint64_t posted_bytes_ = 0, sent_bytes_ = 0;
  int64_t looked_at_ = 0;
  size_t followers_ = 0;
  enum class Claim { kNone, kWaiting, kInStream, kInBuffer } claim_ = Claim::kNone;
  size_t claimed_bytes_ = 0;
  Array<char> claimed_;
  bool asleep_ = false, sleeper_writes_ = false, closed_ = false, stream_closed_ = false;
  bool woke_for_input_ = false;  // A socket says that it has unread bytes only by ending a sleep.
  Error fault_;                  // The fault is set if the peer has broken the protocol.
};

}  // namespace stepwire
