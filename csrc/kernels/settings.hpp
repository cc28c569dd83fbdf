// What the kernels need to know about a table and a step.
#pragma once

#include <cstddef>
#include <cstdint>

namespace stepwire {

enum class InitializerKind { kConstant, kUniform, kNormal };

struct Initializer {
  InitializerKind kind;
  uint64_t seed;
  float low;    // Also the constant.
  float high;   // Exclusive.
  float scale;  // The standard deviation.
};

enum class OptimizerKind { kSgd, kAdagrad, kAdam };

struct Optimizer {
  OptimizerKind kind;
  float initial_accumulator;
  float eps;
  double beta1;
  double beta2;
};

struct Step {
  int64_t clock;  // The steps that the table committed before this one.
  float learning_rate;
  uint32_t divisor;
};

// A row is its weights, then the optimizer's slots.
constexpr size_t floats_per_row(OptimizerKind kind, size_t dim) noexcept {
  switch (kind) {
    case OptimizerKind::kSgd:
      return dim;
    case OptimizerKind::kAdagrad:
      return 2 * dim;
    case OptimizerKind::kAdam:
      return 3 * dim;
  }
  __builtin_unreachable();
}

}  // namespace stepwire
