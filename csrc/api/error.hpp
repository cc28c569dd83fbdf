// How the library fails. Code off the data path throws an Error, and each boundary, to C or to
// Python, turns that into a status and a message.
#pragma once

#include <stepwire/stepwire.h>

#include <exception>

#include "api/text.hpp"

namespace stepwire {

using Status = stepwire_status;

struct Error {
  Error() = default;
  Error(Status status, Pieces pieces) noexcept : status(status), message(concat(pieces)) {}

  Status status = STEPWIRE_OK;
  std::string message;
  int cause = 0;  // An errno, for a failure after which trying again may help.
};

// Makes a failure after which trying again may help. The default message is the errno's own.
Error os_error(int cause, Pieces message = {}) noexcept;
// Returns `result`, or throws os_error(errno) if it is negative.
int checked(int result);

Error as_error(const std::exception& failure) noexcept;

// Runs `work`, and returns false with `*error` set if it fails.
//
// There is no catch-all on purpose. An exiting Python ends its daemon threads by unwinding them
// from inside a plug-in's call, and to catch that, or to pass it through `noexcept`, aborts the
// process.
template <class Work>
bool attempt(Error* error, Work work) {
  try {
    work();
    return true;
  } catch (Error& thrown) {
    *error = std::move(thrown);
  } catch (const std::exception& failure) {
    *error = as_error(failure);
  }
  return false;
}

}  // namespace stepwire
