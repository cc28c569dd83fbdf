#include "transports/hello/token.hpp"

#include <unistd.h>

#include <cstdlib>

#include "base/digests.hpp"
#include "os/random.hpp"

namespace stepwire {
namespace {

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
  const std::string_view token = given->substr(0, given->find_last_not_of("\r\n") + 1);
  if (token.empty()) {
    throw Error(STEPWIRE_BAD_ARGUMENT,
                {"token must not be empty, or a line end alone; check STEPWIRE_TOKEN"});
  }
  return std::string(token);
}

void check_is_guarded(const StreamListener& listener, std::string_view token, bool insecure) {
  if (listener.is_private || !token.empty() || insecure) return;
  throw Error(STEPWIRE_BAD_ARGUMENT,
              {"other machines could reach ", listener.url,
               ", so it needs a token: set "
               "STEPWIRE_TOKEN or pass token=, or say insecure=True (--insecure)"});
}

void check_is_own_user(Stream* stream) {
  const std::optional<uid_t> user = stream->peer_user();
  if (user == geteuid()) return;
  throw Error(STEPWIRE_UNAUTHORIZED,
              {"the server has no token, so it admits only its own user (", geteuid(), "), and ",
               user ? concat({"the client runs as user ", *user}) : "it cannot tell the client's",
               "; give both sides the same STEPWIRE_TOKEN, or start the server with insecure=True "
               "(--insecure) to admit everyone"});
}

Nonce draw_nonce() {
  Nonce nonce;
  random_bytes(nonce.size()).copy(nonce.data(), nonce.size());
  return nonce;
}

Hmac prove(Side prover, std::string_view token, const Nonces& nonces) {
  Hmac proof{};
  if (token.empty()) return proof;
  // The labels differ, or a server without the token could send the client's proof back to it.
  std::string message = prover == Side::kClient ? "stepwire client " : "stepwire server ";
  for (const Nonce& nonce : {nonces.server, nonces.client})
    message.append(nonce.data(), nonce.size());
  hmac_sha256(token, message).copy(proof.data(), proof.size());
  return proof;
}

bool is_proved(Side prover, std::string_view token, const Nonces& nonces, const Hmac& proof) {
  return equal_in_constant_time(prove(prover, token, nonces), proof);
}

}  // namespace stepwire
