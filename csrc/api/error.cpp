#include "api/error.hpp"

#include <cerrno>
#include <cstring>
#include <new>

namespace stepwire {

Error os_error(int cause, Pieces message) noexcept {
  Error error(STEPWIRE_UNREACHABLE, message);
  if (!message.size()) error.message = concat({std::strerror(cause)});
  error.cause = cause;
  return error;
}

int checked(int result) {
  if (result < 0) throw os_error(errno);
  return result;
}

Error as_error(const std::exception& failure) noexcept {
  if (dynamic_cast<const std::bad_alloc*>(&failure)) {
    return {STEPWIRE_OUT_OF_MEMORY, {"the process has run out of memory; free some"}};
  }
  return {STEPWIRE_INTERNAL, {"stepwire met a fault of its own: ", failure.what()}};
}

}  // namespace stepwire

const char* stepwire_status_name(stepwire_status status) {
  static constexpr struct {
    stepwire_status status;
    const char* name;
  } kNames[] = {
      {STEPWIRE_OK, "ok"},
      {STEPWIRE_TRUNCATED, "truncated"},
      {STEPWIRE_BAD_HEADER, "bad_header"},
      {STEPWIRE_BAD_SIZE, "bad_size"},
      {STEPWIRE_UNKNOWN_SESSION, "unknown_session"},
      {STEPWIRE_CONFIG_MISMATCH, "config_mismatch"},
      {STEPWIRE_SESSION_FAILED, "session_failed"},
      {STEPWIRE_UNCOMMITTED_CLOSE, "uncommitted_close"},
      {STEPWIRE_OUT_OF_ORDER, "out_of_order"},
      {STEPWIRE_CHUNK_COUNT_CHANGED, "chunk_count_changed"},
      {STEPWIRE_CONFLICTING_RETRY, "conflicting_retry"},
      {STEPWIRE_APPLY_FAILED, "apply_failed"},
      {STEPWIRE_SESSION_ENDED, "session_ended"},
      {STEPWIRE_NOT_FINITE, "not_finite"},
      {STEPWIRE_LIMIT_EXCEEDED, "limit_exceeded"},
      {STEPWIRE_OUT_OF_MEMORY, "out_of_memory"},
      {STEPWIRE_FENCED, "fenced"},
      {STEPWIRE_BAD_FRAME, "bad_frame"},
      {STEPWIRE_BAD_REQUEST, "bad_request"},
      {STEPWIRE_UNSUPPORTED, "unsupported"},
      {STEPWIRE_UNAUTHORIZED, "unauthorized"},
      {STEPWIRE_INTERNAL, "internal"},
      {STEPWIRE_TIMEOUT, "timeout"},
      {STEPWIRE_UNREACHABLE, "unreachable"},
      {STEPWIRE_CLOSED, "closed"},
      {STEPWIRE_FORKED, "forked"},
      {STEPWIRE_ADDRESS_IN_USE, "address_in_use"},
      {STEPWIRE_CANNOT_LISTEN, "cannot_listen"},
      {STEPWIRE_SHM_FULL, "shm_full"},
      {STEPWIRE_MEMLOCK_LIMIT, "memlock_limit"},
      {STEPWIRE_TRANSPORT_UNAVAILABLE, "transport_unavailable"},
      {STEPWIRE_BAD_ARGUMENT, "bad_argument"},
  };
  for (const auto& each : kNames) {
    if (each.status == status) return each.name;
  }
  return "unknown";
}
