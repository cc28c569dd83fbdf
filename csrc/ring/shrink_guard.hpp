#pragma once

#include <cstddef>

namespace stepwire {

// Keeps the process alive when a peer shrinks a file that both have mapped. A POSIX segment cannot
// be sealed, so the SIGBUS is caught, and the whole mapping becomes private zeros: to a ring, an
// impossible cursor. Any other SIGBUS goes to the handler that was there before.
class ShrinkGuard {
 public:
  ShrinkGuard() = default;
  ShrinkGuard(const ShrinkGuard&) = delete;
  ~ShrinkGuard() { release(); }

  // Returns false when memory is short.
  [[nodiscard]] bool cover(char* base, size_t bytes) noexcept;
  // Call before the mapping goes.
  void release() noexcept;

  struct Span;

 private:
  Span* span_ = nullptr;
};

}  // namespace stepwire
