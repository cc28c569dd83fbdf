// Puts the coordinator's refusals into words. Call these before anything else happens to the table.
#pragma once

#include "coordinator/core/steps.hpp"

namespace stepwire {

std::string reason_for(const Steps& steps, Status status, const Header& header) noexcept;

// The reason, after the name of the table or of the session's tables.
inline std::string explain(const Steps& steps, Status status, const Header& header) noexcept {
  const std::string reason = reason_for(steps, status, header);
  if (header.session == steps.session.config.session)
    return concat({steps.session.title, ": ", reason});
  return concat({"table ", in_quotes(steps.own.name), ": ", reason});
}

// Starts a cause with its table, where the session's title does not say which it is.
inline std::string in_table(const Steps& steps, const Member& table) noexcept {
  return steps.members().size() > 1 ? concat({"in table ", in_quotes(table.name), ", "}) : "";
}

}  // namespace stepwire
