// The sparse group lasso optimizers of Yue et al. (ECML PKDD 2021). docs/reference/tables.md has
// the rules. A row is w, the plain optimizer's slots, z, and one float that is 1 once the row has
// been updated.
#pragma once

#include "kernels/magnitude.hpp"
#include "kernels/optimizers.hpp"

namespace stepwire::kernel {

struct GroupLasso {
  float l1, l2;
  double l21;

  GroupLasso(const Optimizer& how, const Step& step) noexcept
      : l1(step.learning_rate * how.l1),
        l2(2 * step.learning_rate * how.l2),
        l21(step.learning_rate * how.l21) {}

  // w = P(z, r), where r = sqrt(squares) + eps. Returns a bound on w, z and the squares.
  Magnitude project(float* __restrict w, const float* __restrict z, const float* __restrict squares,
                    float eps, size_t dim) const noexcept {
    const float bound = l1;
    for (size_t i = 0; i < dim; ++i) {
      const float above = z[i] < -bound ? -bound : z[i];
      w[i] = (above > bound ? bound : above) - z[i];
    }
    const double norm = __builtin_sqrt(sum_of_squares(dim, [w](size_t i) { return w[i]; }));
    const double threshold = l21 * __builtin_sqrt(static_cast<double>(dim));
    Magnitude largest = magnitude_of(static_cast<float>(norm) + bound);
    if (norm <= threshold) {
      for (size_t i = 0; i < dim; ++i) w[i] = 0.0f;
      return std::max(largest, peak(squares, dim));
    }
    const float shrink = 1 - threshold / norm, ridge = l2;
    for (size_t i = 0; i < dim; ++i) {
      w[i] = shrink * w[i] / (__builtin_sqrtf(squares[i]) + eps + ridge);
      largest = std::max(largest, std::max(magnitude_of(w[i]), magnitude_of(squares[i])));
    }
    return largest;
  }
};

// z stands for the weights, and would undo a change to them at the next update. Without it, that
// update starts from the weights, as a row's first does.
inline void forget_weights(OptimizerKind kind, float* const* rows, size_t count,
                           size_t dim) noexcept {
  if (!is_group_lasso(kind)) return;
  const size_t end = floats_per_row(kind, dim);
  for (size_t n = 0; n < count; ++n) {
    for (size_t i = end - dim - 1; rows[n] && i < end; ++i) rows[n][i] = 0.0f;
  }
}

struct GroupAdagrad {
  static constexpr OptimizerKind kKind = OptimizerKind::kGroupAdagrad;
  Adagrad plain;
  GroupLasso lasso;

  GroupAdagrad(const Optimizer& how, const Step& step) noexcept
      : plain(how, step), lasso(how, step) {}

  Magnitude operator()(float* __restrict w, Mean gradient, size_t dim) const noexcept {
    const Adagrad rule = plain;
    float* a = w + dim;
    float* z = a + dim;
    const float updated = z[dim];
#pragma GCC ivdep
    for (size_t i = 0; i < dim; ++i) {
      const float g = gradient(w, i);
      const float r_before = updated * (__builtin_sqrtf(a[i]) + rule.eps);
      a[i] += g * g;
      z[i] += rule.rate * g - (__builtin_sqrtf(a[i]) + rule.eps - r_before) * w[i];
    }
    z[dim] = 1;
    return lasso.project(w, z, a, rule.eps, dim);
  }
};

struct GroupAdam {
  static constexpr OptimizerKind kKind = OptimizerKind::kGroupAdam;
  Adam plain;
  GroupLasso lasso;

  GroupAdam(const Optimizer& how, const Step& step) noexcept : plain(how, step), lasso(how, step) {}

  Magnitude operator()(float* __restrict w, Mean gradient, size_t dim) const noexcept {
    const Adam rule = plain;
    float* m = w + dim;
    float* v = m + dim;
    float* z = v + dim;
    const float updated = z[dim];
#pragma GCC ivdep
    for (size_t i = 0; i < dim; ++i) {
      const float r_before = updated * (__builtin_sqrtf(v[i]) + rule.eps);
      rule.move_moments(m[i], v[i], gradient(w, i));
      z[i] += rule.rate * m[i] - (__builtin_sqrtf(v[i]) + rule.eps - r_before) * w[i];
    }
    z[dim] = 1;
    return lasso.project(w, z, v, rule.eps, dim);
  }
};

}  // namespace stepwire::kernel
