// What every function of the C interface shares: checks of its arguments, and its way to fail.
#pragma once

#include "api/error.hpp"

namespace stepwire {

// Writes the failure's message to `out`, which may be null, and returns its status.
Status report(const Error& failure, stepwire_error* out) noexcept;

// Runs the body of a C function.
template <class Body>
Status c_call(stepwire_error* out, Body body) {
  Error failure;
  return attempt(&failure, body) ? STEPWIRE_OK : report(failure, out);
}

// Runs a body that returns its status, since throwing is too slow for one that a loop expects.
template <class Body>
Status c_call_or_status(stepwire_error* out, Body body) {
  Status status = STEPWIRE_OK;
  const Status thrown = c_call(out, [&] { status = body(); });
  return thrown ? thrown : status;
}

[[noreturn]] void refuse_null(const char* name);

// Returns the argument called `name`, unless it is null.
template <class T>
T* required(T* pointer, const char* name) {
  if (!pointer) refuse_null(name);
  return pointer;
}

// Checks an array of `count` items, which may be null if it is empty.
void check_array(const void* items, size_t count, size_t item_bytes, size_t alignment,
                 const char* name);

// A table's name, of 1 to 255 characters as everywhere else.
std::string_view checked_name(const char* name);

void copy_options(const void* given, void* known, size_t known_size);

// A copy of a caller's options, or the defaults for null.
template <class Options>
Options read_options(const Options* given) {
  Options options{};
  if (given) copy_options(given, &options, sizeof options);
  return options;
}

}  // namespace stepwire
