#include "transports/hello/hello.hpp"

#include <cerrno>

#include "os/clock.hpp"
#include "os/polling.hpp"
#include "os/random.hpp"
#include "transports/hello/token.hpp"
#include "transports/stream/json.hpp"
#include "transports/stream/ops.hpp"

namespace stepwire {
namespace {

// Version 2 adds operations to version 1 and changes none, so one dispatcher serves both.
uint32_t newest_version(Service service) noexcept { return service == Service::kTables ? 2 : 1; }

// Returns the body of the next frame, once it has all come. A refusal is thrown.
std::optional<std::string> receive_hello(Link* link, uint16_t expected_op) {
  std::optional<ShortFrame> frame = link->receive_short();
  if (!frame) return std::nullopt;
  if (frame->op != expected_op)
    throw Error(STEPWIRE_BAD_FRAME, {"the peer does not speak stepwire's protocol"});
  if (frame->status) throw frame->refusal();
  return std::move(frame->body);
}

std::string await_hello(Link* link, uint16_t expected_op, int64_t deadline) {
  while (true) {
    if (auto body = receive_hello(link, expected_op)) return std::move(*body);
    if (now_ns() >= deadline) throw os_error(ETIMEDOUT, {kNoAnswerToHello});
    if (const int events = link->prepare_sleep()) poll_until(link->stream->fd(), events, deadline);
    link->stream->wake(true);
  }
}

// Release 0.1.0 has only tables, and names no service. So tables are what no name stands for.
const char* service_field(Service service) noexcept {
  return service == Service::kMessages ? R"(,"service":"messages")" : "";
}

Service service_of(const JsonObject& message) {
  if (!message.has("service")) return Service::kTables;
  if (message.string("service") == "messages") return Service::kMessages;
  throw Error(STEPWIRE_UNSUPPORTED,
              {"the listening side has no service ", in_quotes(message.string("service")),
               "; upgrade stepwire there"});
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
  const char* const versions = newest_version(service) == 2 ? "[1,2]" : "[1]";
  link->send_short(kHelloOp, concat({R"({"versions":)", versions, service_field(service), "}"}));
  const JsonObject challenge(await_hello(link, kHelloOp, deadline), "Challenge");
  const uint32_t version = challenge.number("version", 1, newest_version(service));
  if (service_of(challenge) != service) throw other_service(service_of(challenge));

  const std::string nonce = challenge.has("nonce") ? challenge.string("nonce") : "";
  const std::string proof =
      token.empty() || nonce.empty() ? "null" : json_string(prove(token, nonce));
  const std::string channel_field = channel ? concat({R"(,"channel":)", channel}) : "";
  link->send_short(kProofOp, concat({R"({"proof":)", proof, channel_field, "}"}));
  const JsonObject welcome(await_hello(link, kProofOp, deadline), "Welcome");
  return {
      welcome.string("server"), static_cast<uint32_t>(welcome.number("chunk_bytes", 1, UINT32_MAX)),
      static_cast<uint32_t>(welcome.number("frame_bytes", kFrameBytesMin, UINT32_MAX)), version};
}

uint16_t HelloAnswer::expected_op() const noexcept { return nonce_.empty() ? kHelloOp : kProofOp; }

bool HelloAnswer::advance(Link* link, Service service, std::string_view token,
                          std::string_view read_token) {
  if (nonce_.empty()) {
    auto body = receive_hello(link, kHelloOp);
    if (!body) return false;
    const JsonObject hello(std::move(*body), "Hello");
    uint32_t version = newest_version(service);
    while (version && !hello.lists("versions", version)) --version;
    if (!version) {
      throw Error(STEPWIRE_UNSUPPORTED, {"the server speaks frames up to version ",
                                         newest_version(service), "; upgrade stepwire there"});
    }
    if (service_of(hello) != service) throw other_service(service);
    in_hex(random_bytes(32)).append_to(&nonce_);
    link->send_short(kHelloOp, concat({R"({"version":)", version, R"(,"nonce":)",
                                       token.empty() ? "null" : json_string(nonce_),
                                       service_field(service), "}"}));
  }
  auto body = receive_hello(link, kProofOp);
  if (!body) return false;
  const JsonObject answer(std::move(*body), "Proof");
  const std::string proof = answer.has("proof") ? answer.string("proof") : "";
  link->channel = answer.has("channel") ? answer.number("channel", 1, INT64_MAX) : 0;
  link->is_read_only = !read_token.empty() && is_proved(read_token, nonce_, proof);
  if (!token.empty() && !is_proved(token, nonce_, proof) && !link->is_read_only) {
    throw Error(STEPWIRE_UNAUTHORIZED,
                {proof.empty() ? "the server needs a token" : "the token is wrong",
                 "; pass the server's as token=, or set STEPWIRE_TOKEN"});
  }
  return true;
}

void HelloAnswer::welcome(Link* link, const Welcome& welcome) const {
  link->send_short(kProofOp,
                   concat({R"({"server":)", json_string(welcome.server), R"(,"chunk_bytes":)",
                           welcome.chunk_bytes, R"(,"frame_bytes":)", welcome.frame_bytes, "}"}));
}

void HelloAnswer::refuse(Link* link, const Error& why) const {
  link->send_short(expected_op(), why.message, why.status);
}

}  // namespace stepwire
