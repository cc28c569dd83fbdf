// Who may connect: whoever proves the token, which itself is never sent.
#pragma once

#include <array>
#include <optional>

#include "transports/stream/stream.hpp"

namespace stepwire {

// Returns the token that was given, or else STEPWIRE_TOKEN, or else an empty one.
std::string find_token(std::optional<std::string_view> given);

// Throws if other machines could reach the listener, and nothing would keep strangers out.
void check_is_guarded(const StreamListener& listener, std::string_view token, bool insecure);

using Nonce = std::array<char, 32>;
using Hmac = std::array<char, 32>;

Hmac prove(std::string_view token, const Nonce& nonce);
bool is_proved(std::string_view token, const Nonce& nonce, const Hmac& proof);

}  // namespace stepwire
