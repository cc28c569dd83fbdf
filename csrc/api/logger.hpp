#pragma once

#include "api/error.hpp"

namespace stepwire {

// Tells the logger of stepwire_set_logger(). Python's logger waits for the GIL, so the caller must
// hold no lock that a thread with the GIL may be waiting for.
void log_message(int level, Pieces message);

}  // namespace stepwire
