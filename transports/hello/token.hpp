// Who may connect: whoever proves the token, which itself is never sent. With no token, the
// listener's own user.
#pragma once

#include <array>
#include <optional>

#include "transports/stream/version.hpp"

namespace stepwire {

// Returns the token that was given, or else STEPWIRE_TOKEN, or else an empty one. The line end that
// it may have kept from a file is left out.
std::string find_token(std::optional<std::string_view> given);

// Throws if other machines could reach the listener, and nothing would keep strangers out.
void check_is_guarded(const StreamListener& listener, std::string_view token, bool insecure);
// Throws STEPWIRE_UNAUTHORIZED unless the peer is known to run as this process's user.
void check_is_own_user(Stream* stream);

using Nonce = std::array<char, 32>;
using Hmac = std::array<char, 32>;

// Each side draws one of these, so that neither can be answered with a proof from another hello.
struct Nonces {
  Nonce server, client;
};

Nonce draw_nonce();
// The proof of an empty token is all zeros.
Hmac prove(Side prover, std::string_view token, const Nonces& nonces);
bool is_proved(Side prover, std::string_view token, const Nonces& nonces, const Hmac& proof);

}  // namespace stepwire
