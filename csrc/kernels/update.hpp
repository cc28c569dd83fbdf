#pragma once

#include "base/prefetch.hpp"
#include "kernels/group_lasso.hpp"
#include "kernels/optimizers.hpp"
#include "kernels/widths.hpp"

namespace stepwire::kernel {

template <class Rule>
inline void update_by(const Rule rule, float* const* rows, const float* const* sums, size_t count,
                      uint32_t given_dim) noexcept {
  with_width(given_dim, [=](auto dim) {
    const size_t floats = floats_per_row(Rule::kKind, dim);
    const auto fetch = [=](size_t i) {
      if (rows[i]) [[likely]]
        prefetch_row(rows[i], floats);
    };
    with_prefetch(count, floats, fetch, [=](size_t i) {
      if (rows[i]) [[likely]]
        rule(rows[i], sums[i], dim);
    });
  });
}

inline void update(const Optimizer* how, const Step* step, float* const* rows,
                   const float* const* sums, size_t count, uint32_t dim) noexcept {
  const auto run = [=](const auto rule) { update_by(rule, rows, sums, count, dim); };
  if (step->adds) forget_weights(how->kind, rows, count, dim);
  switch (step->adds ? OptimizerKind::kSgd : how->kind) {
    case OptimizerKind::kSgd:
      return run(Sgd(*how, *step));
    case OptimizerKind::kAdagrad:
      return run(Adagrad(*how, *step));
    case OptimizerKind::kRowwiseAdagrad:
      return run(RowwiseAdagrad(*how, *step));
    case OptimizerKind::kAdam:
      return run(Adam(*how, *step));
    case OptimizerKind::kGroupAdagrad:
      return run(GroupAdagrad(*how, *step));
    case OptimizerKind::kGroupAdam:
      return run(GroupAdam(*how, *step));
  }
}

}  // namespace stepwire::kernel
