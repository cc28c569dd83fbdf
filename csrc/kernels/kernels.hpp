// The loops that run over floats, compiled once for each instruction set and chosen at run time.
#pragma once

#include "kernels/settings.hpp"

namespace stepwire {

// A gradient for a key that the step has carried before.
struct Repeat {
  float* sum;  // The key's first gradient.
  const float* term;
};

struct Kernels {
  const char* name;
  // The position of the first NaN or infinity, or `count`.
  size_t (*first_not_finite)(const float* values, size_t count) noexcept;
  // Copies rows to consecutive places in `out`, which need not be aligned. Passes over null rows.
  void (*gather)(const float* const* rows, size_t count, uint32_t dim, char* out) noexcept;
  // Adds each term to its sum, in order. False if a sum is then not finite.
  bool (*add_repeats)(const Repeat* repeats, size_t count, uint32_t dim) noexcept;
  void (*write_means)(const float* const* sums, size_t count, uint32_t dim, float divisor,
                      float* out) noexcept;
  void (*initialize)(const Initializer* how, uint64_t key, uint32_t dim, char* out) noexcept;
  // Passes over null rows.
  void (*update)(const Optimizer* how, const Step* step, float* const* rows,
                 const float* const* sums, size_t count, uint32_t dim) noexcept;
};

// The n-th set that this CPU can run, widest first. Null after the last.
const Kernels* supported_kernels(size_t n) noexcept;

// The supported set that STEPWIRE_KERNELS names, or else the widest. Read once.
const Kernels& kernels() noexcept;

}  // namespace stepwire
