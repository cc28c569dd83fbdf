#pragma once

#include "base/prefetch.hpp"
#include "kernels/group_lasso.hpp"
#include "kernels/magnitude.hpp"
#include "kernels/optimizers.hpp"
#include "kernels/rows.hpp"
#include "kernels/widths.hpp"

namespace stepwire::kernel {

// Calls apply(row, sum) for each row, and returns the largest result.
inline Magnitude for_each_row(float* const* rows, Sums sums, size_t count, auto dim, auto floats,
                              float* before, auto apply) noexcept {
  const auto fetch = [=](size_t i) {
    // The pull may have left the row in another core's cache, which must give it up.
    if (rows[i]) [[likely]]
      prefetch_row<prefetch_to_write>(rows[i], floats);
    prefetch_row(sums.rows[i], dim);
  };
  Magnitude largest = 0;
  with_prefetch(count, floats + dim, fetch, [=, &largest](size_t i) {
    float* const row = rows[i];
    if (!row) [[unlikely]]
      return;
    if (before) copy_row(reinterpret_cast<char*>(before + i * floats), row, floats);
    alignas(kCacheLineBytes) float bounded[Sums::kBoundedDimMax];
    const bool is_bounded = sums.bound < kInfinite;
    if (is_bounded) bound_row(bounded, sums.rows[i], dim, sums.bound);
    largest = std::max(largest, apply(row, is_bounded ? bounded : sums.rows[i]));
  });
  return largest;
}

template <class Rule>
inline Magnitude update_by(const Optimizer& how, const Step& step, float* const* rows, Sums sums,
                           size_t count, uint32_t given_dim, float* before) noexcept {
  const Rule rule(how, step);
  const float divisor = step.divisor;
  if constexpr (!is_group_lasso(Rule::kKind)) {
    if (how.weight_decay != 0 && !step.adds) {
      const size_t floats = floats_per_row(Rule::kKind, given_dim);
      const float added = how.decouples_decay ? 0 : how.weight_decay;
      const float kept =
          how.decouples_decay ? 1 - double{step.learning_rate} * how.weight_decay : 1;
      return for_each_row(rows, sums, count, given_dim, floats, before,
                          [=](float* row, const float* sum) {
                            for (size_t i = 0; kept != 1 && i < given_dim; ++i) row[i] *= kept;
                            rule(row, MeanWithDecay{{sum, divisor}, added}, given_dim);
                            return peak(row, floats);
                          });
    }
  }
  return with_width(given_dim, [=](auto dim) {
    const size_t floats = floats_per_row(Rule::kKind, dim);
    return for_each_row(rows, sums, count, dim, floats, before, [=](float* row, const float* sum) {
      if constexpr (is_group_lasso(Rule::kKind)) {
        return rule(row, Mean{sum, divisor}, dim);
      } else {
        rule(row, Mean{sum, divisor}, dim);
        return Magnitude{0};
      }
    });
  });
}

inline Magnitude update(const Optimizer* how, const Step* step, float* const* rows, Sums sums,
                        size_t count, uint32_t dim, float* before) noexcept {
  if (step->adds) forget_weights(how->kind, rows, count, dim);
  switch (step->adds ? OptimizerKind::kSgd : how->kind) {
    case OptimizerKind::kSgd:
      return update_by<Sgd>(*how, *step, rows, sums, count, dim, before);
    case OptimizerKind::kAdagrad:
      return update_by<Adagrad>(*how, *step, rows, sums, count, dim, before);
    case OptimizerKind::kRowwiseAdagrad:
      return update_by<RowwiseAdagrad>(*how, *step, rows, sums, count, dim, before);
    case OptimizerKind::kAdam:
      return update_by<Adam>(*how, *step, rows, sums, count, dim, before);
    case OptimizerKind::kGroupAdagrad:
      return update_by<GroupAdagrad>(*how, *step, rows, sums, count, dim, before);
    case OptimizerKind::kGroupAdam:
      return update_by<GroupAdam>(*how, *step, rows, sums, count, dim, before);
  }
  __builtin_unreachable();
}

}  // namespace stepwire::kernel
