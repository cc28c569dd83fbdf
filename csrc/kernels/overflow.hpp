// Proves, from two magnitudes, that a step leaves every weight and slot finite. Ordinary steps pass
// by a wide margin, so they need neither a trial run nor a copy of their rows to undo.
#pragma once

#include <cmath>

#include "kernels/magnitude.hpp"
#include "kernels/settings.hpp"

namespace stepwire {

constexpr bool has_moments(OptimizerKind kind) noexcept {
  return kind == OptimizerKind::kAdam || kind == OptimizerKind::kGroupAdam;
}

// `sums` bounds every gradient. `stored` is infinite unless all rows are finite, and bounds what
// the proof needs: Adam's first moments, and every weight and slot of a rule that measures rows.
// False means only "perhaps".
inline bool cannot_overflow(const Optimizer& how, const Step& step, Magnitude stored,
                            Magnitude sums) noexcept {
  // Adding less than 2^103 to a finite float rounds to a finite one, however large it was. So the
  // plain rules need only bound what they add. The factor of 8 covers rounding.
  constexpr double kSafe = 0x1p100;
  if (stored >= kInfinite) return false;
  const double s = std::bit_cast<float>(stored);
  if (step.adds) return std::bit_cast<float>(sums) < kSafe;
  const double decay = how.weight_decay * s, g = std::bit_cast<float>(sums) + decay;
  const double shrink = double{step.learning_rate} * how.weight_decay;
  if (how.weight_decay != 0 && !(g < kSafe && (1 + shrink) * (1 + s) < kSafe)) return false;
  if (how.kind == OptimizerKind::kSgd) return step.learning_rate * g < kSafe;

  // Every other rule divides by r = sqrt(squares) + eps, which is at least this.
  const double eps = how.has_late_eps ? how.eps * std::sqrt(1 - how.beta2) : how.eps;
  const double r_min = std::sqrt(double{how.initial_accumulator}) + eps;
  // Adam's correction of bias raises the rate the most in the first step.
  const double rate = step.learning_rate / (1 - how.beta1);
  double dividend = (1 + rate) * (1 + g + (has_moments(how.kind) ? s : 0));
  if (is_group_lasso(how.kind)) dividend += s + (std::sqrt(s + g * g) + how.eps) * s;
  return g * g < kSafe && dividend / std::min(r_min, 1.0) < kSafe;
}

// What `stored` becomes in a step, apart from what some rules measure as they write.
inline Magnitude stored_after(const Optimizer& how, const Step& step, Magnitude stored,
                              Magnitude sums) noexcept {
  const float s = std::bit_cast<float>(stored), g = std::bit_cast<float>(sums);
  // The bounds repeat the rules' own operations on larger values, and rounding keeps the order.
  if (step.adds) return how.measures_rows() ? magnitude_of(s + g) : stored;
  if (!has_moments(how.kind)) return stored;
  return magnitude_of(static_cast<float>(how.beta1) * s + static_cast<float>(1 - how.beta1) * g);
}

// Whether a row's slots are in the ranges that training keeps them in, as the proof above assumes.
// The slots of a checkpoint that another program wrote may not be.
inline bool slots_are_in_range(const Optimizer& how, const float* slots, size_t dim) noexcept {
  const size_t count = floats_per_row(how.kind, dim) - dim;
  const float* const squares = has_moments(how.kind) ? slots + dim : slots;
  int outside = is_group_lasso(how.kind) && std::abs(slots[count - 1]) > 1;
  for (size_t i = 0; i < std::min(dim, count); ++i) outside |= squares[i] < how.initial_accumulator;
  return !outside;
}

}  // namespace stepwire
