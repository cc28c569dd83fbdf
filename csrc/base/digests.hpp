// The two standard hashes that the library needs. They are written here because it may depend on
// nothing that pip cannot bring. The tests compare both with Python's.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace stepwire {

// The 32 bytes of HMAC (RFC 2104) with SHA-256 (FIPS 180-4).
std::string hmac_sha256(std::string_view key, std::string_view message);

// BLAKE2b (RFC 7693) with no key and a digest of 8 bytes, read as a little-endian number.
uint64_t blake2b_64(std::string_view message) noexcept;

}  // namespace stepwire
