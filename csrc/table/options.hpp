#pragma once

#include "api/error.hpp"
#include "table/table.hpp"

namespace stepwire {

// Checks a table's options as C has them, and throws STEPWIRE_BAD_ARGUMENT for one that is wrong.
void check_options(const stepwire_table_options& options);

// The settings for options that have been checked, here or by Python. The seeds depend on the
// table's name, so that two tables with the same options start with different rows.
TableSettings table_settings(std::string_view name, const stepwire_table_options& options);

}  // namespace stepwire
