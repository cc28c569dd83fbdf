#pragma once

#include <cstddef>
#include <cstdint>

namespace stepwire {

// XXH3-64 with seed 0, which makes a key of a string. The xxhash package has no C interface, and a
// call of it through Python costs several times what hashing a short string does.
uint64_t xxh3(const char* text, size_t size) noexcept;

}  // namespace stepwire
