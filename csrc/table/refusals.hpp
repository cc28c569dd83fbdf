#pragma once

#include "api/text.hpp"
#include "table/table.hpp"

namespace stepwire {

// Says why a step was refused with StepResult::kNotFinite.
inline std::string explain_overflow(const Table& table) noexcept {
  return concat({"it would leave NaN or infinity in the weights or optimizer slots of key ",
                 table.overflowed_key(),
                 ", so no row was changed; clip the gradients or lower lr, or if that row is "
                 "already out of range, assign or delete it"});
}

}  // namespace stepwire
