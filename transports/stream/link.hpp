#pragma once

#include <cstring>
#include <optional>
#include <type_traits>

#include "base/byte_queue.hpp"
#include "transports/stream/stream.hpp"
#include "wire/codec.hpp"

namespace stepwire {

// The body of a short frame is a struct with no padding, which lies in memory as on the wire.
template <class Body>
concept WireStruct = std::has_unique_object_representations_v<Body>;

// A whole frame of a set-up or a hello, which are short and too rare for their copies to matter.
struct ShortFrame {
  uint16_t op, status;
  std::string body;

  // Returns the error that the frame's status means. A peer cannot judge our caller's arguments.
  Error refusal() const {
    return {status == STEPWIRE_BAD_ARGUMENT ? Status{STEPWIRE_BAD_FRAME} : status, {body}};
  }

  // Returns the body, or throws the refusal that the frame is. `name` names the body in an error.
  template <WireStruct Body>
  Body read(const char* name) const {
    if (status) throw refusal();
    if (body.size() != sizeof(Body)) {
      throw Error(STEPWIRE_BAD_FRAME,
                  {"the peer's ", name, " has ", body.size(), " bytes, and not ", sizeof(Body)});
    }
    Body result;
    std::memcpy(&result, body.data(), sizeof result);
    return result;
  }
};

// Throws STEPWIRE_BAD_FRAME for a field of the peer's that is not from `low` to `high`.
void check_range(const char* field, uint64_t value, uint64_t low, uint64_t high);

// A link carries frames over any stream. It has the frame being read, and the bytes that the stream
// has yet to take. Only linger() blocks, and only the calls for short frames throw.
class Link {
 public:
  static constexpr size_t kShortBodyBytesMax = 2048;

  explicit Link(std::unique_ptr<Stream> stream) noexcept : stream(std::move(stream)) {}

  // Returns true once `frame` holds the header of the frame being read.
  // A reader that may want lend_body() asks for the header `alone`.
  bool receive_header(bool alone = false);
  // Lends the whole body until the stream's give_back(), or returns null if it has to be copied.
  const char* lend_body();
  // Goes on filling `body`, or discards the bytes if it is null. Returns true at the frame's end.
  bool receive_body(char* body) { return receive_up_to(body, frame.length); }
  // Receives into a `body` that so far has room for only the first `end` bytes.
  bool receive_up_to(char* body, size_t end);
  // Receives a body that fills the buffers from `*next` to before `end`, which change as they fill.
  // The place at `end` is overwritten.
  bool receive_into(iovec** next, iovec* end);
  bool is_mid_frame() const noexcept { return in_frame || ahead_start_ != ahead_end_; }

  // Gives room for a body, in the stream itself if it can, or null on failure. post() sends it.
  char* claim(size_t length);
  void post(const Frame& frame);
  // Posts a frame whose body goes to a place, as Stream::divert() has it.
  void post_diverted(const Frame& frame, uint64_t place, uint64_t offset);
  void post_copy(const Frame& frame, const char* body);
  // Sends a body of `header`, if it is not null, and then the buffers, straight from where they
  // lie. The buffers are borrowed until flush() returns true, or until stop_borrowing().
  void post_borrowed(Frame frame, const Header* header, const iovec* buffers, size_t count);
  // Copies what is left of a borrowed body, because a frame that has begun must be finished.
  void stop_borrowing() noexcept;
  size_t unsent_bytes() const noexcept { return outbox_.size() + borrowed_bytes_; }
  // Writes what the stream will take. Returns true when nothing is left.
  bool flush() { return unsent_bytes() ? write_unsent() : !failure; }

  // Returns whether bytes that have already left the stream let a receive make progress.
  bool has_input() const noexcept;
  // Returns the poll events to sleep on, or 0 if there is work to do first.
  int prepare_sleep();
  // Takes the stream's bytes early, until `limit` are kept, for a sender that has to wait: a stream
  // with unread bytes lets nobody sleep. Returns true if it took any.
  bool read_early(size_t limit);

  void send_short(uint16_t op, std::string_view body, Status status = STEPWIRE_OK);
  void send_struct(uint16_t op, const WireStruct auto& body) {
    send_short(op, {reinterpret_cast<const char*>(&body), sizeof body});
  }
  // Returns nothing until the whole frame has come.
  std::optional<ShortFrame> receive_short();

  // Waits until closing the stream would lose nothing that it has taken, or until the deadline.
  void linger(int64_t deadline);

  const std::unique_ptr<Stream> stream;
  uint64_t channel = 0;       // A server of tables keeps the channel of the client's hello here.
  bool is_read_only = false;  // A server sets this if the client has proved the reading token.
  int failure = 0;            // The failure is an errno, once the link is of no more use.
  uint64_t moved_bytes = 0;
  const bool* awaits_sync = nullptr;  // While this is set and true, nothing goes out.
  Frame frame{};
  bool in_frame = false;
  size_t body_read = 0;

 private:
  // Looking ahead so far brings a small frame in with its header, in one system call.
  static constexpr size_t kLookaheadBytes = 4096;

  bool may_write() const noexcept { return !awaits_sync || !*awaits_sync; }
  size_t count_moved(ssize_t result) noexcept;
  size_t read(const iovec* buffers, int count);
  bool discard_up_to(size_t end);
  bool write_unsent();
  char* claim_in_outbox(size_t size) noexcept;

  ByteQueue outbox_;
  // The first unsent buffer is at `next_borrowed_`. The place before it is free for the outbox,
  // so that one write takes both.
  Array<iovec> borrowed_;
  size_t next_borrowed_ = 0, end_borrowed_ = 0, borrowed_bytes_ = 0;
  char* claimed_ = nullptr;
  bool claimed_in_place_ = false;
  ByteQueue early_;
  std::string short_body_;
  size_t ahead_start_ = 0, ahead_end_ = 0;
  char ahead_[kLookaheadBytes];
};

}  // namespace stepwire
