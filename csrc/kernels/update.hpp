#pragma once

#include "kernels/group_lasso.hpp"
#include "kernels/optimizers.hpp"
#include "kernels/prefetch.hpp"

namespace stepwire::kernel {

inline void update(const Optimizer* how, const Step* step, float* const* rows,
                   const float* const* sums, size_t count, uint32_t dim) noexcept {
  const RowPrefetcher row_prefetcher(floats_per_row(how->kind, dim)), sum_prefetcher(dim);
  const auto run = [&](const auto rule) {
    const size_t ahead = std::min(row_prefetcher.ahead, count);
    for (size_t i = 0; i < count + ahead; ++i) {
      if (i < count && rows[i]) {
        row_prefetcher.fetch(rows[i]);
        sum_prefetcher.fetch(sums[i]);
      }
      if (i >= ahead && rows[i - ahead]) rule(rows[i - ahead], sums[i - ahead], dim);
    }
  };
  switch (how->kind) {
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
