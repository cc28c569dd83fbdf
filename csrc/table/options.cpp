#include "table/options.hpp"

#include <cfloat>

#include "base/digests.hpp"
#include "base/float_mode.hpp"
#include "kernels/overflow.hpp"

namespace stepwire {
namespace {

static_assert(STEPWIRE_GROUP_ADAM == static_cast<int>(OptimizerKind::kGroupAdam));
static_assert(STEPWIRE_NORMAL == static_cast<int>(InitializerKind::kNormal));

constexpr uint32_t kTableDimMax = 65536;
constexpr uint32_t kEvictAfterMax = 1 << 30;  // The table keeps ages in 32 bits.

void check_range(const char* name, double value, double low, double high) {
  if (value >= low && value <= high) return;
  if (low == high)
    throw Error(STEPWIRE_BAD_ARGUMENT,
                {"this optimizer or initializer has no ", name, ", so it must be 0, not ", value});
  throw Error(STEPWIRE_BAD_ARGUMENT, {name, " must be from ", low, " to ", high, ", not ", value});
}

bool has_late_eps(uint32_t optimizer) noexcept {
  return optimizer == STEPWIRE_ADAMW || optimizer == STEPWIRE_ADAM_LATE_EPS;
}

OptimizerKind kind_of(uint32_t optimizer) noexcept {
  if (has_late_eps(optimizer)) return OptimizerKind::kAdam;
  // FTRL-Proximal is the group lasso rule with no penalty on groups.
  return optimizer == STEPWIRE_FTRL ? OptimizerKind::kGroupAdagrad
                                    : static_cast<OptimizerKind>(optimizer);
}

void check_optimizer(const stepwire_table_options& options) {
  check_range("optimizer", options.optimizer, STEPWIRE_SGD, STEPWIRE_ADAM_LATE_EPS);
  const OptimizerKind kind = kind_of(options.optimizer);
  const bool is_ftrl = options.optimizer == STEPWIRE_FTRL;
  const bool accumulates =
      options.optimizer == STEPWIRE_ADAGRAD || options.optimizer == STEPWIRE_GROUP_ADAGRAD;
  check_range("initial_accumulator", options.initial_accumulator, 0, accumulates ? FLT_MAX : 0);
  // If nothing kept the divisor above 0, then 0/0 would ruin rows.
  const bool needs_eps = kind != OptimizerKind::kSgd && options.initial_accumulator < FLT_MIN;
  check_range("eps", options.eps, needs_eps && !is_ftrl ? FLT_MIN : 0,
              kind == OptimizerKind::kSgd ? 0 : FLT_MAX);
  const double beta_max = has_moments(kind) ? 1 - DBL_EPSILON / 2 : 0,
               penalty_max = is_group_lasso(kind) ? FLT_MAX : 0;
  check_range("beta1", options.beta1, 0, beta_max);
  check_range("beta2", options.beta2, 0, beta_max);
  check_range("l1", options.l1, 0, penalty_max);
  check_range("l2", options.l2, 0, penalty_max);
  check_range("l21", options.l21, 0, is_ftrl ? 0 : penalty_max);
  check_range("weight_decay", options.weight_decay, 0, is_group_lasso(kind) ? 0 : FLT_MAX);
}

void check_initializer(const stepwire_table_options& options) {
  check_range("initializer", options.initializer, STEPWIRE_CONSTANT, STEPWIRE_NORMAL);
  const double value_max = options.initializer == STEPWIRE_CONSTANT ? FLT_MAX : 0;
  const double bound_max = options.initializer == STEPWIRE_UNIFORM ? FLT_MAX : 0;
  check_range("value", options.value, -value_max, value_max);
  check_range("low", options.low, -bound_max, bound_max);
  check_range("high", options.high, -bound_max, bound_max);
  check_range("high - low", options.high - options.low, 0, FLT_MAX);
  // Draws reach 5.8 times the standard deviation.
  if (options.initializer == STEPWIRE_NORMAL) check_range("std", options.std, 0, FLT_MAX / 8);
}

uint64_t seed_for(std::string_view table, uint64_t seed) {
  return blake2b_64(std::to_string(seed).append(":").append(table));
}

}  // namespace

void check_options(const stepwire_table_options& options) {
  check_range("dim", options.dim, 1, kTableDimMax);
  check_optimizer(options);
  check_initializer(options);
  check_range("evict_after", options.evict_after, 0, kEvictAfterMax);
  check_range("min_count", options.min_count, 0, 1u << 31);
  check_range("probability", options.probability, 0, 1);
  if (options.min_count && options.probability) {
    throw Error(STEPWIRE_BAD_ARGUMENT,
                {"a table admits keys by min_count or by probability; set only one"});
  }
}

TableSettings table_settings(std::string_view name, const stepwire_table_options& options) {
  const StandardFloats standard;
  TableSettings settings{};
  settings.dim = options.dim;
  settings.evict_after = options.evict_after;
  settings.optimizer = {kind_of(options.optimizer),
                        static_cast<float>(options.initial_accumulator),
                        static_cast<float>(options.eps),
                        options.beta1,
                        options.beta2,
                        options.l1,
                        options.l2,
                        options.l21,
                        static_cast<float>(options.weight_decay),
                        options.optimizer == STEPWIRE_ADAMW,
                        has_late_eps(options.optimizer)};
  if (options.optimizer == STEPWIRE_FTRL) {
    // With so small a beta nothing changes, except that an untouched weight is not 0/0.
    settings.optimizer.eps = std::max(settings.optimizer.eps, 0x1p-80f);
    settings.optimizer.l2 /= 2;  // FTRL's penalty is half of l2 times the square.
  }
  Initializer& initializer = settings.initializer;
  initializer.kind = static_cast<InitializerKind>(options.initializer);
  initializer.seed = seed_for(name, options.seed);
  initializer.low = options.initializer == STEPWIRE_CONSTANT ? options.value : options.low;
  initializer.high = options.high;
  initializer.scale = options.initializer == STEPWIRE_NORMAL ? options.std : 0;
  settings.admission = {static_cast<uint32_t>(std::max<uint64_t>(options.min_count, 1)),
                        options.probability ? options.probability : 1,
                        seed_for(name, options.probability_seed)};
  return settings;
}

}  // namespace stepwire
