#include "transports/hello/hello.hpp"

#include <cerrno>

#include "os/clock.hpp"
#include "os/polling.hpp"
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
  Nonce nonce;
};

struct ProvedWelcome {
  Welcome welcome;
  Hmac hmac;  // A server that has no token sends zeros.
};

static_assert(sizeof(Hello) == 16 && sizeof(Challenge) == 44 && sizeof(Proof) == 72 &&
              sizeof(ProvedWelcome) == 56);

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

Error wrong_proof(std::string_view token, const Hmac& proof) {
  if (token.empty()) {
    return {STEPWIRE_UNAUTHORIZED,
            {"the client has a token, and the server has none; start the server with the same "
             "STEPWIRE_TOKEN, or give the client no token= and unset its STEPWIRE_TOKEN"}};
  }
  return {STEPWIRE_UNAUTHORIZED,
          {proof == Hmac{} ? "the server needs a token" : "the token is wrong",
           "; pass the server's as token=, or set STEPWIRE_TOKEN"}};
}

}  // namespace

Welcome say_hello(Link* link, Service service, std::string_view token, uint64_t channel,
                  int64_t deadline) {
  link->send_struct(kHelloOp, Hello{{}, service});
  const ShortFrame first = await_hello(link, kHelloOp, deadline);
  check_version(first, Side::kServer);
  const Nonces nonces{first.read<Challenge>("challenge").nonce, draw_nonce()};

  link->send_struct(kProofOp, Proof{prove(Side::kClient, token, nonces), channel, nonces.client});
  const auto [welcome, hmac] = await_hello(link, kProofOp, deadline).read<ProvedWelcome>("welcome");
  if (!token.empty() && !is_proved(Side::kServer, token, nonces, hmac)) {
    throw Error(STEPWIRE_UNAUTHORIZED,
                {"the server has not proved that it has the client's token, so it may be a "
                 "stranger's; check the URL, and what listens there"});
  }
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
    const Challenge challenge{{}, draw_nonce()};
    link->send_struct(kHelloOp, challenge);
    nonce_ = challenge.nonce;
  }
  const auto second = receive_hello(link, kProofOp);
  if (!second) return false;
  const auto proof = second->read<Proof>("proof");
  const Nonces nonces{*nonce_, proof.nonce};
  link->is_read_only =
      !read_token.empty() && is_proved(Side::kClient, read_token, nonces, proof.hmac);
  if (!link->is_read_only && !is_proved(Side::kClient, token, nonces, proof.hmac))
    throw wrong_proof(token, proof.hmac);
  own_proof_ = prove(Side::kServer, link->is_read_only ? read_token : token, nonces);
  if (service == Service::kTables) {
    check_range("channel", proof.channel, 1, INT64_MAX);
    link->channel = proof.channel;
  }
  return true;
}

void HelloAnswer::welcome(Link* link, const Welcome& welcome) const {
  link->send_struct(kProofOp, ProvedWelcome{welcome, own_proof_});
}

void HelloAnswer::refuse(Link* link, const Error& why) const {
  link->send_short(nonce_ ? kProofOp : kHelloOp, why.message, why.status);
}

}  // namespace stepwire
