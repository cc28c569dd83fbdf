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

enum class OptimizerKind { kSgd, kAdagrad, kRowwiseAdagrad, kAdam, kGroupAdagrad, kGroupAdam };

struct Optimizer {
  OptimizerKind kind;
  float initial_accumulator;
  float eps;
  double beta1;
  double beta2;
  double l1;
  double l2;
  double l21;
};

struct Step {
  int64_t clock;  // The steps that the table committed before this one.
  float learning_rate;
  uint32_t divisor;
  bool adds = false;  // The sums are changes to add to the weights, past the optimizer.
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
    case OptimizerKind::kRowwiseAdagrad:
      return dim + 1;
    case OptimizerKind::kGroupAdagrad:
      return 3 * dim + 1;
    case OptimizerKind::kGroupAdam:
      return 4 * dim + 1;
  }
  __builtin_unreachable();
}

}  // namespace stepwire
