#pragma once

#include <sys/random.h>

#include "api/error.hpp"

namespace stepwire {

// Bytes that nobody can predict. The kernel gives up to 256 in one piece, whatever signals come.
inline std::string random_bytes(uint8_t count) {
  std::string bytes(count, '\0');
  checked(getrandom(bytes.data(), count, 0));
  return bytes;
}

}  // namespace stepwire
