#include "transports/hello/hello.hpp"

#include <cerrno>

#include "os/clock.hpp"
#include "os/polling.hpp"
#include "os/random.hpp"
#include "transports/stream/ops.hpp"
#include "transports/stream/version.hpp"

namespace stepwire {
namespace {

struct Hello {
  Preamble preamble;
  Service service;
};

struct Challenge {
  Preamble preamble;
  Nonce nonce;
};

struct Proof {
  Hmac hmac;  // A client that has no token sends zeros.
  uint64_t channel;
};

static_assert(sizeof(Hello) == 16 && sizeof(Challenge) == 44 && sizeof(Proof) == 40);

// Returns the next frame, once it has all come.
std::optional<ShortFrame> receive_hello(Link* link, uint16_t expected_op) {
  std::optional<ShortFrame> frame = link->receive_short();
  if (frame && frame->op != expected_op)
    throw Error(STEPWIRE_BAD_FRAME, {"the peer does not speak stepwire's protocol"});
  return frame;
}

ShortFrame await_hello(Link* link, uint16_t expected_op, int64_t deadline) {
  while (true) {
    if (auto frame = receive_hello(link, expected_op)) return std::move(*frame);
    if (now_ns() >= deadline) throw os_error(ETIMEDOUT, {kNoAnswerToHello});
    if (const int events = link->prepare_sleep()) poll_until(link->stream->fd(), events, deadline);
    link->stream->wake(true);
  }
}

Error other_service(Service listening) {
  if (listening == Service::kTables) {
    return {STEPWIRE_UNSUPPORTED,
            {"that address has a stepwire server, and not a listener for messages; reach it with "
             "stepwire.connect()"}};
  }
  return {STEPWIRE_UNSUPPORTED,
          {"that address has a listener for messages, and not a stepwire server; reach it with "
           "dial()"}};
}

}  // namespace

Welcome say_hello(Link* link, Service service, std::string_view token, uint64_t channel,
                  int64_t deadline) {
  link->send_struct(kHelloOp, Hello{{}, service});
  const ShortFrame first = await_hello(link, kHelloOp, deadline);
  check_version(first, Side::kServer);
  const Nonce nonce = first.read<Challenge>("challenge").nonce;

  link->send_struct(kProofOp, Proof{token.empty() ? Hmac{} : prove(token, nonce), channel});
  const auto welcome = await_hello(link, kProofOp, deadline).read<Welcome>("welcome");
  check_range("chunk_bytes", welcome.chunk_bytes, 1, UINT32_MAX);
  check_range("frame_bytes", welcome.frame_bytes, kFrameBytesMin, UINT32_MAX);
  return welcome;
}

bool HelloAnswer::advance(Link* link, Service service, std::string_view token,
                          std::string_view read_token) {
  if (!nonce_) {
    const auto first = receive_hello(link, kHelloOp);
    if (!first) return false;
    check_version(*first, Side::kClient);
    if (first->read<Hello>("hello").service != service) throw other_service(service);
    Challenge challenge;
    random_bytes(sizeof(Nonce)).copy(challenge.nonce.data(), sizeof(Nonce));
    link->send_struct(kHelloOp, challenge);
    nonce_ = challenge.nonce;
  }
  const auto second = receive_hello(link, kProofOp);
  if (!second) return false;
  const auto proof = second->read<Proof>("proof");
  link->is_read_only = !read_token.empty() && is_proved(read_token, *nonce_, proof.hmac);
  if (!token.empty() && !is_proved(token, *nonce_, proof.hmac) && !link->is_read_only) {
    throw Error(STEPWIRE_UNAUTHORIZED,
                {proof.hmac == Hmac{} ? "the server needs a token" : "the token is wrong",
                 "; pass the server's as token=, or set STEPWIRE_TOKEN"});
  }
  if (service == Service::kTables) {
    check_range("channel", proof.channel, 1, INT64_MAX);
    link->channel = proof.channel;
  }
  return true;
}

void HelloAnswer::welcome(Link* link, const Welcome& welcome) const {
  link->send_struct(kProofOp, welcome);
}

void HelloAnswer::refuse(Link* link, const Error& why) const {
  link->send_short(nonce_ ? kProofOp : kHelloOp, why.message, why.status);
}

}  // namespace stepwire
