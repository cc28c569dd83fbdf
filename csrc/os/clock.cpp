#include "os/clock.hpp"

#include "api/error.hpp"

namespace stepwire {

Deadline Deadline::after(double seconds) {
  constexpr double kSecondsMax = 4e9;  // Over a century, and far from where nanoseconds overflow.
  if (!(seconds >= 0)) {
    throw Error(STEPWIRE_BAD_ARGUMENT,
                {"a timeout must be 0 or more seconds, or INFINITY, not ", seconds});
  }
  return {static_cast<int64_t>((seconds < kSecondsMax ? seconds : kSecondsMax) * 1e9), true};
}

}  // namespace stepwire
