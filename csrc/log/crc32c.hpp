#pragma once

#include <cstddef>
#include <cstdint>

namespace stepwire {

// CRC-32C (Castagnoli) of the bytes that gave `so_far`, followed by these. Start with 0.
uint32_t crc32c(uint32_t so_far, const char* bytes, size_t count) noexcept;
// The same without the CPU's own instruction, which crc32c() uses where there is one.
uint32_t crc32c_portable(uint32_t so_far, const char* bytes, size_t count) noexcept;

}  // namespace stepwire
