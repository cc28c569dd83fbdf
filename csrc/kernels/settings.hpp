// What the kernels need to know about a table and a step.
#pragma once

#include <cstddef>
#include <cstdint>

namespace stepwire {

enum class InitializerKind { kConstant, kUniform, kNormal };

struct Initializer {
  InitializerKind kind;
  uint64_t seed;
  float low;    // A constant initializer keeps its value here.
  float high;   // Every value is below this.
  float scale;  // The standard deviation.
};

enum class OptimizerKind { kSgd, kAdagrad, kRowwiseAdagrad, kAdam, kGroupAdagrad, kGroupAdam };

constexpr bool is_group_lasso(OptimizerKind kind) noexcept {
  return kind == OptimizerKind::kGroupAdagrad || kind == OptimizerKind::kGroupAdam;
}

struct Optimizer {
  OptimizerKind kind;
  float initial_accumulator;
  float eps;
  double beta1;
  double beta2;
  double l1;
  double l2;
  double l21;
  float weight_decay;
  bool decouples_decay;  // AdamW shrinks the weights. Other rules add the decay to the gradient.
  bool has_late_eps;  // Adam and AdamW add eps after they correct the bias, and SparseAdam before.

  // Whether the rule finds the largest value that it writes, since nothing else bounds that.
  constexpr bool measures_rows() const noexcept {
    return is_group_lasso(kind) || weight_decay != 0;
  }
};

struct Step {
  int64_t clock;  // The steps that the table took before this one. Skipped ones do not count.
  float learning_rate;
  uint32_t divisor;
  bool adds = false;  // The sums are changes to add to the weights, past the optimizer.
  // The step is applied even if it overflows, as one from the log must be: it was acknowledged.
  bool unchecked = false;
  bool undoable = false;  // The table keeps what it needs to undo the step.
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
