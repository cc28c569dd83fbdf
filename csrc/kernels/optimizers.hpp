// The update rules. Each lane does the same float32 operations in the same order at any vector
// width, and the build forbids fusing them, so every CPU gives the same bits.
#pragma once

#include "kernels/prefetch.hpp"
#include "kernels/settings.hpp"

namespace stepwire::kernel {

// Adding zero first turns a lone -0.0 into the +0.0 that a sum starting from zero gives.
inline float mean_of(float sum, float divisor) noexcept { return (0.0f + sum) / divisor; }

// By squaring, because pow() differs between versions of libm.
inline double power(double base, uint64_t exponent) noexcept {
  double result = 1;
  for (; exponent; exponent >>= 1, base *= base) {
    if (exponent & 1) result *= base;
  }
  return result;
}

struct Sgd {
  float rate, divisor;

  Sgd(const Optimizer&, const Step& step) noexcept
      : rate(step.learning_rate), divisor(step.divisor) {}

  void operator()(float* __restrict w, const float* __restrict sum, size_t dim) const noexcept {
    for (size_t i = 0; i < dim; ++i) w[i] -= rate * mean_of(sum[i], divisor);
  }
};

struct Adagrad {
  float rate, divisor, eps;

  Adagrad(const Optimizer& how, const Step& step) noexcept
      : rate(step.learning_rate), divisor(step.divisor), eps(how.eps) {}

  void operator()(float* __restrict w, const float* __restrict sum, size_t dim) const noexcept {
    float* a = w + dim;
#pragma GCC ivdep
    for (size_t i = 0; i < dim; ++i) {
      const float g = mean_of(sum[i], divisor);
      a[i] += g * g;
      w[i] -= rate * (g / (__builtin_sqrtf(a[i]) + eps));
    }
  }
};

struct Adam {
  float rate, divisor, eps, beta1, beta2, rest1, rest2;

  Adam(const Optimizer& how, const Step& step) noexcept
      : rate(step.learning_rate * __builtin_sqrt(1 - power(how.beta2, step.clock + 1)) /
             (1 - power(how.beta1, step.clock + 1))),
        divisor(step.divisor),
        eps(how.eps),
        beta1(how.beta1),
        beta2(how.beta2),
        rest1(1 - how.beta1),
        rest2(1 - how.beta2) {}

  void operator()(float* __restrict w, const float* __restrict sum, size_t dim) const noexcept {
    float* m = w + dim;
    float* v = m + dim;
#pragma GCC ivdep
    for (size_t i = 0; i < dim; ++i) {
      const float g = mean_of(sum[i], divisor);
      m[i] = beta1 * m[i] + rest1 * g;
      v[i] = beta2 * v[i] + rest2 * (g * g);
      w[i] -= rate * (m[i] / (__builtin_sqrtf(v[i]) + eps));
    }
  }
};

inline void update(const Optimizer* how, const Step* step, float* const* rows,
                   const float* const* sums, size_t count, uint32_t dim) noexcept {
  const RowPrefetcher row_prefetcher(floats_per_row(how->kind, dim)), sum_prefetcher(dim);
  const auto run = [&](const auto rule) {
    const size_t ahead = row_prefetcher.ahead;
    for (size_t i = 0; i < count + ahead; ++i) {
      if (i < count) {
        row_prefetcher.fetch(rows[i]);
        sum_prefetcher.fetch(sums[i]);
      }
      if (i >= ahead) rule(rows[i - ahead], sums[i - ahead], dim);
    }
  };
  switch (how->kind) {
    case OptimizerKind::kSgd:
      return run(Sgd(*how, *step));
    case OptimizerKind::kAdagrad:
      return run(Adagrad(*how, *step));
    case OptimizerKind::kAdam:
      return run(Adam(*how, *step));
  }
}

}  // namespace stepwire::kernel
