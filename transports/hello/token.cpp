#include "transports/hello/token.hpp"

#include <cstdlib>

#include "base/digests.hpp"

namespace stepwire {
namespace {

std::string_view without_line_end(std::string_view token) noexcept {
  return token.substr(0, token.find_last_not_of("\r\n") + 1);
}

// The time that this takes does not tell how much of a proof is right.
bool equal_in_constant_time(const Hmac& expected, const Hmac& given) noexcept {
  volatile char differences = 0;
  for (size_t i = 0; i < given.size(); ++i) differences = differences | (expected[i] ^ given[i]);
  return !differences;
}

}  // namespace

std::string find_token(std::optional<std::string_view> given) {
  if (!given) {
    const char* const variable = std::getenv("STEPWIRE_TOKEN");
    if (!variable || !*variable) return {};
    given = variable;
  }
  if (without_line_end(*given).empty()) {
    throw Error(STEPWIRE_BAD_ARGUMENT,
                {"token must not be empty, or a line end alone; check STEPWIRE_TOKEN"});
  }
  return std::string(*given);
}

void check_is_guarded(const StreamListener& listener, std::string_view token, bool insecure) {
  if (listener.is_private || !token.empty() || insecure) return;
  throw Error(STEPWIRE_BAD_ARGUMENT,
              {"other machines could reach ", listener.url,
               ", so it needs a token: set "
               "STEPWIRE_TOKEN or pass token=, or say insecure=True (--insecure)"});
}

Hmac prove(std::string_view token, const Nonce& nonce) {
  const std::string message = std::string("stepwire hello ").append(nonce.data(), nonce.size());
  Hmac proof;
  hmac_sha256(token, message).copy(proof.data(), proof.size());
  return proof;
}

bool is_proved(std::string_view token, const Nonce& nonce, const Hmac& proof) {
  // Either side's token may have kept the line end of the file that it was made from.
  bool proved = equal_in_constant_time(prove(token, nonce), proof);
  for (const char* line_end : {"", "\n", "\r\n"}) {
    const std::string spelling = std::string(without_line_end(token)) + line_end;
    proved |= equal_in_constant_time(prove(spelling, nonce), proof);
  }
  return proved;
}

}  // namespace stepwire
