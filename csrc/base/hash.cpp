#include "base/hash.hpp"

#include <chrono>

namespace stepwire {

uint64_t fresh_salt() noexcept {
  const auto now = std::chrono::steady_clock::now().time_since_epoch().count();
  return mix64(static_cast<uint64_t>(now) ^ mix64(reinterpret_cast<uintptr_t>(&now)));
}

}  // namespace stepwire
