#pragma once

#include <cstdint>

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

namespace stepwire {

// Rounds to nearest and keeps subnormals while it lives. Other libraries in the process can turn
// on flush-to-zero, which threads inherit, and that would change our bits.
class StandardFloats {
 public:
  StandardFloats() noexcept : saved_(get()) {
    if (saved_ & kModeBits) set(saved_ & ~kModeBits);
  }
  StandardFloats(const StandardFloats&) = delete;
  ~StandardFloats() {
    if (saved_ & kModeBits) set(saved_);
  }

 private:
#if defined(__x86_64__)
  static constexpr uint64_t kModeBits = 0xE040;  // MXCSR: FTZ, rounding, DAZ.
  static uint64_t get() noexcept { return _mm_getcsr(); }
  static void set(uint64_t mode) noexcept { _mm_setcsr(static_cast<unsigned>(mode)); }
#elif defined(__aarch64__)
  static constexpr uint64_t kModeBits = 0x01C00000;  // FPCR: FZ, rounding.
  static uint64_t get() noexcept {
    uint64_t mode;
    asm volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
  }
  static void set(uint64_t mode) noexcept { asm volatile("msr fpcr, %0" : : "r"(mode) : "memory"); }
#else
#error "stepwire builds on x86-64 and aarch64"
#endif
  const uint64_t saved_;
};

}  // namespace stepwire
