// The two round trips that start every connection. docs/internals/protocol.md describes them.
#pragma once

#include "transports/hello/token.hpp"
#include "transports/stream/link.hpp"

namespace stepwire {

inline constexpr uint32_t kFrameBytesMin = 64 << 10;
inline constexpr const char* kNoAnswerToHello =
    "the server took the connection but did not answer the hello, as one does that is still "
    "recovering, or a follower that has no copy yet: its log says";

// What a connection is for. Two sides that differ in this could make nothing of each other's
// frames.
enum class Service : uint32_t { kTables = 1, kMessages = 2 };

// What the listening side tells a peer that it admits.
struct Welcome {
  uint8_t server[16];  // A listener for messages has no id, and sends zeros.
  uint32_t chunk_bytes, frame_bytes;
};
static_assert(sizeof(Welcome) == 24);

// The side that dials blocks here, and with a token returns only if the other side has proved it.
// An os_error() is thrown where trying again may help.
Welcome say_hello(Link* link, Service service, std::string_view token, uint64_t channel,
                  int64_t deadline);

// The side that listens never blocks. Call advance() until it returns true or throws, and then
// welcome() or refuse().
class HelloAnswer {
 public:
  bool advance(Link* link, Service service, std::string_view token, std::string_view read_token);
  void welcome(Link* link, const Welcome& welcome) const;
  void refuse(Link* link, const Error& why) const;

 private:
  std::optional<Nonce> nonce_;  // There is none until the peer's first frame has been answered.
  Hmac own_proof_{};
};

}  // namespace stepwire
