// The update rules. Each lane does the same float32 operations in the same order at any vector
// width, and the build forbids fusing them, so every CPU gives the same bits.
#pragma once

#include "kernels/settings.hpp"

namespace stepwire::kernel {

// Adding zero first turns a lone -0.0 into the +0.0 that a sum starting from zero gives.
inline float mean_of(float sum, float divisor) noexcept { return (0.0f + sum) / divisor; }

// Raises by squaring, because pow() differs between versions of libm.
inline double power(double base, uint64_t exponent) noexcept {
  double result = 1;
  for (; exponent; exponent >>= 1, base *= base) {
    if (exponent & 1) result *= base;
  }
  return result;
}

// There are eight running sums, whatever the vector width. They are doubles, in which no square of
// a float overflows or vanishes.
template <class Value>
inline double sum_of_squares(size_t count, Value value) noexcept {
  constexpr size_t kLanes = 8;
  double lanes[kLanes] = {};
  const auto add = [&](size_t lane, size_t i) {
    lanes[lane] += double{value(i)} * double{value(i)};
  };
  size_t i = 0;
  for (; i + kLanes <= count; i += kLanes) {
    for (size_t lane = 0; lane < kLanes; ++lane) add(lane, i + lane);
  }
  for (size_t lane = 0; i + lane < count; ++lane) add(lane, i + lane);
  return ((lanes[0] + lanes[4]) + (lanes[2] + lanes[6])) +
         ((lanes[1] + lanes[5]) + (lanes[3] + lanes[7]));
}

// A rule gets a row's gradient as one of these two, which it reads at i before it writes w[i].
struct Mean {
  const float* __restrict sum;
  float divisor;

  float operator()(const float*, size_t i) const noexcept { return mean_of(sum[i], divisor); }
};

struct MeanWithDecay {
  Mean mean;
  float decay;

  float operator()(const float* w, size_t i) const noexcept { return mean(w, i) + decay * w[i]; }
};

struct Sgd {
  static constexpr OptimizerKind kKind = OptimizerKind::kSgd;
  float rate;

  Sgd(const Optimizer&, const Step& step) noexcept : rate(step.adds ? -1 : step.learning_rate) {}

  void operator()(float* __restrict w, auto gradient, size_t dim) const noexcept {
#pragma GCC ivdep
    for (size_t i = 0; i < dim; ++i) w[i] -= rate * gradient(w, i);
  }
};

struct Adagrad {
  static constexpr OptimizerKind kKind = OptimizerKind::kAdagrad;
  float rate, eps;

  Adagrad(const Optimizer& how, const Step& step) noexcept
      : rate(step.learning_rate), eps(how.eps) {}

  void operator()(float* __restrict w, auto gradient, size_t dim) const noexcept {
    float* a = w + dim;
#pragma GCC ivdep
    for (size_t i = 0; i < dim; ++i) {
      const float g = gradient(w, i);
      a[i] += g * g;
      w[i] -= rate * (g / (__builtin_sqrtf(a[i]) + eps));
    }
  }
};

struct RowwiseAdagrad : Adagrad {
  static constexpr OptimizerKind kKind = OptimizerKind::kRowwiseAdagrad;
  using Adagrad::Adagrad;

  void operator()(float* __restrict w, auto gradient, size_t dim) const noexcept {
    const auto g = [=](size_t i) { return gradient(w, i); };
    w[dim] += static_cast<float>(sum_of_squares(dim, g) / static_cast<double>(dim));
    const float scale = rate / (__builtin_sqrtf(w[dim]) + eps);
#pragma GCC ivdep
    for (size_t i = 0; i < dim; ++i) w[i] -= scale * gradient(w, i);
  }
};

struct Adam {
  static constexpr OptimizerKind kKind = OptimizerKind::kAdam;
  float rate, eps, beta1, beta2, rest1, rest2;

  Adam(const Optimizer& how, const Step& step) noexcept
      : rate(step.learning_rate * root_correction(how, step) /
             (1 - power(how.beta1, step.clock + 1))),
        eps(how.has_late_eps ? how.eps * root_correction(how, step) : how.eps),
        beta1(how.beta1),
        beta2(how.beta2),
        rest1(1 - how.beta1),
        rest2(1 - how.beta2) {}

  static double root_correction(const Optimizer& how, const Step& step) noexcept {
    return __builtin_sqrt(1 - power(how.beta2, step.clock + 1));
  }

  void move_moments(float& m, float& v, float g) const noexcept {
    m = beta1 * m + rest1 * g;
    v = beta2 * v + rest2 * (g * g);
  }

  void operator()(float* __restrict w, auto gradient, size_t dim) const noexcept {
    float* m = w + dim;
    float* v = m + dim;
#pragma GCC ivdep
    for (size_t i = 0; i < dim; ++i) {
      move_moments(m[i], v[i], gradient(w, i));
      w[i] -= rate * (m[i] / (__builtin_sqrtf(v[i]) + eps));
    }
  }
};

}  // namespace stepwire::kernel
