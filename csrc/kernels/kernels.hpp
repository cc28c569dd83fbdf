// The loops that run over floats, compiled once for each instruction set and chosen at run time.
#pragma once

#include "kernels/magnitude.hpp"
#include "kernels/settings.hpp"

namespace stepwire {

// A gradient for a key that the step has carried before.
struct Repeat {
  float* sum;
  const float* so_far;  // The sum so far is at `sum`, unless that has yet to be written.
  const float* term;
};

// The merged gradients of some rows. If another process can change them, `bound` is below
// kInfinite. Each is then read once, and cut off at that size.
struct Sums {
  // Rows of up to this many floats are cut off on the stack.
  static constexpr size_t kBoundedDimMax = 1024;

  const float* const* rows;
  Magnitude bound = kInfinite;
};

// One feature's ids, in bags.
struct Bags {
  const uint32_t* places;  // Each id's row.
  const int64_t* offsets;  // Where each bag starts, and the last ends. Without, each id is a bag.
  const float* weights;    // Each id has a weight, unless this is null.
  size_t count, dim;
  size_t stride;  // The floats from one bag's result to the next.
  bool is_mean;
};

// Row i of `out` is to be the packed row at `places[i]`.
struct Spread {
  const char* packed;
  const uint32_t* places;
  size_t count;
  uint32_t dim;
  bool is_narrow;  // The packed rows are in bfloat16.
  float* out;
};

struct Kernels {
  const char* name;
  Magnitude (*peak)(const float* values, size_t count) noexcept;
  // The position of the first NaN or infinity, or `count`.
  size_t (*first_not_finite)(const float* values, size_t count) noexcept;
  // Copies rows to consecutive places in `out`, which need not be aligned. Passes over null rows.
  void (*gather)(const float* const* rows, size_t count, uint32_t dim, char* out) noexcept;
  // Adds each term to its sum, in order. Returns the peak of those sums.
  Magnitude (*add_repeats)(const Repeat* repeats, size_t count, uint32_t dim) noexcept;
  void (*write_means)(const float* const* sums, size_t count, uint32_t dim, float divisor,
                      float* out) noexcept;
  void (*initialize)(const Initializer* how, uint64_t key, uint32_t dim, char* out) noexcept;
  // Passes over null rows. Returns a bound on what the rule wrote if it measures rows, or else 0.
  // Unless `before` is null, each row is first copied to its place there.
  Magnitude (*update)(const Optimizer* how, const Step* step, float* const* rows, Sums sums,
                      size_t count, uint32_t dim, float* before) noexcept;
  void (*copy_bounded)(Sums sums, size_t count, uint32_t dim, float* out) noexcept;
  void (*pool)(const Bags* bags, const float* rows, float* out) noexcept;
  // Adds each bag's gradient to the sums of its ids' rows, in the order of the ids.
  void (*unpool)(const Bags* bags, const float* gradient, float* sums) noexcept;
  // Rounds floats to the nearest even bfloat16, and returns their peak from before. Neither array
  // need be aligned, and both may start at one address.
  Magnitude (*narrow)(const char* values, size_t count, char* out) noexcept;
  void (*widen)(const char* values, size_t count, float* out) noexcept;
  void (*spread)(const Spread* spread) noexcept;
  // Adds each term, in order, to the sum at its place, which starts at +0.0 unless `is_repeat`.
  // Returns the peak of those sums.
  Magnitude (*sum_by_place)(const float* terms, const uint32_t* places, const bool* is_repeat,
                            size_t count, uint32_t dim, float* sums) noexcept;
};

// Returns the n-th set that this CPU can run, widest first, or null after the last.
const Kernels* supported_kernels(size_t n) noexcept;

// The supported set that STEPWIRE_KERNELS names, or else the widest. The choice is made once.
const Kernels& kernels() noexcept;

}  // namespace stepwire
