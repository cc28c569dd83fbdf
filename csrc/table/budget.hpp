#pragma once

#include <cstddef>
#include <cstdint>

namespace stepwire {

// The memory that all the tables of one server may take together.
struct Budget {
  size_t limit = SIZE_MAX;
  size_t used = 0;

  bool allows(size_t bytes) const noexcept { return bytes <= limit - used; }
  [[nodiscard]] bool charge(size_t bytes) noexcept {
    if (!allows(bytes)) return false;
    used += bytes;
    return true;
  }
};

}  // namespace stepwire
