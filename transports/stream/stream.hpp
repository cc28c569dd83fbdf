// What every transport provides: byte streams that never block, and a way to listen and to dial.
//
// A plug-in implements these in Python, so none of them is `noexcept`; attempt() says why.
#pragma once

#include <sys/uio.h>

#include <memory>
#include <optional>

#include "api/error.hpp"

namespace stepwire {

class PeerArea;

// One connection, reliable and in order. One thread uses it at a time.
class Stream {
 public:
  Stream() = default;
  Stream(const Stream&) = delete;
  virtual ~Stream() = default;

  // Returns the descriptor to sleep on, or -1 once the stream is closed.
  virtual int fd() const = 0;

  // Both calls return the bytes moved, 0 if none can be moved yet, or minus an errno after the end.
  virtual ssize_t read(const iovec* buffers, int count) = 0;
  virtual ssize_t write(const iovec* buffers, int count) = 0;

  // Gives room to write in place, or null if there is none now. publish() sends what was written.
  virtual char* reserve(size_t /*size*/) { return nullptr; }
  virtual void publish(size_t /*size*/) {}
  // Returns the most that reserve() is sure to give, once the peer has read all.
  virtual size_t reserved_bytes_max() const { return 0; }
  // Reads in place, or gives null unless all those bytes have come. The peer cannot reuse their
  // room until give_back().
  virtual const char* lend(size_t /*size*/) { return nullptr; }
  virtual void give_back() {}
  // What reserve() or lend() has given then outlasts close(), until the destructor.
  virtual void keep_mapped() {}

  // Passes the descriptor of an OwnArea to the peer, ahead of what is written next. Returns false
  // if that has failed.
  virtual bool offer_area(int /*fd*/) { return false; }
  // Maps the area that the peer has offered. `area` stays null if there is none to be mapped.
  virtual void accept_area() {}
  std::shared_ptr<PeerArea> area;
  // Lets a network card send from the start of an OwnArea, whose pages must then stay as they are.
  // What is written from there is borrowed until the peer has answered it.
  virtual void pin_area(char* /*base*/, size_t /*bytes*/) {}

  // A stream that `can_pin_area` lets the peer write these bytes of an OwnArea, and no others,
  // until close_places(). Returns a place to tell the peer of, or 0 if they are to be copied.
  virtual uint64_t open_place(uint64_t /*owner*/, char* /*start*/, size_t /*bytes*/) { return 0; }
  // Closes the places of one owner, or with 0 all. Returns whether any was open.
  virtual bool close_places(uint64_t /*owner*/) { return false; }
  // `after` so many more bytes have been written, the next `size` go to `offset` in a place of the
  // peer's. They still count in the stream, where the peer skips them.
  virtual void divert(size_t /*after*/, size_t /*size*/, uint64_t /*place*/, uint64_t /*offset*/) {}
  // Discards bytes without copying them. Returns how many, or 0 if they must be read instead.
  virtual size_t skip(size_t /*size*/) { return 0; }

  // Returns the poll events on fd() that end a wait to read or, if `writing`, to read or write.
  // 0 means that there is no need to sleep.
  virtual int prepare_sleep(bool writing) = 0;
  // Ends a sleep. `signalled` says that fd() may have reported an event.
  virtual void wake(bool /*signalled*/) {}

  // Returns the user of this machine who has dialled, or nothing if that cannot be told.
  virtual std::optional<uid_t> peer_user() { return std::nullopt; }

  // Says why the stream ended, given the errno that it ended with.
  virtual std::string explain(int cause) { return os_error(cause).message; }

  // Returns false while close() would lose written bytes. Wait for fd(), wake(), and ask again.
  virtual bool has_delivered() { return true; }
  // Before a close, waits until the peer's system has all that was written, and discards input.
  virtual void drain(int64_t /*deadline*/) {}
  // Says that the peer may leave bytes unread for any time, which a stepwire server never does.
  virtual void allow_slow_reader() {}
  // Ends the stream for both sides, at once.
  virtual void close() = 0;

  // Asking this stream for bytes takes no system call, so a waiter should poll it and not fd().
  bool in_memory = false;
  bool can_offer_area = false, can_pin_area = false;
};

class StreamListener {
 public:
  StreamListener() = default;
  StreamListener(const StreamListener&) = delete;
  virtual ~StreamListener() = default;

  // The descriptor is readable when accept() may have something to do.
  virtual int fd() const = 0;
  // Returns null if nobody is waiting. A stream that needs more set-up does that as it is read.
  // Throws an os_error() when the process is short of descriptors or memory.
  virtual std::unique_ptr<Stream> accept() = 0;

  std::string url;          // A peer would dial this URL, which has the real port.
  bool is_private = false;  // Only this machine can connect, so no token is needed.
};

struct ListenOptions {
  std::string advertise;      // The listener's URL names this host, unless it is empty.
  bool catch_sigbus = false;  // See ShrinkGuard.
};

struct DialOptions {
  int64_t deadline;
  // shm:// borrows this empty shared memory object for its rings, or with -1 makes one.
  int segment = -1;
};

// A URL that its transport has checked. Any thread may use it.
class Endpoint {
 public:
  virtual ~Endpoint() = default;
  virtual std::unique_ptr<StreamListener> listen(const ListenOptions& options) const = 0;
  // Makes one attempt, and throws an os_error() where another may succeed.
  virtual std::unique_ptr<Stream> dial(const DialOptions& options) const = 0;
};

// Returns the error for an address that cannot be had. `if_busy` is the advice if it is taken.
Error cannot_listen(std::string_view url, const Error& cause, std::string_view if_busy);

}  // namespace stepwire
