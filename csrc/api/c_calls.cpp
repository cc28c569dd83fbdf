#include "api/c_calls.hpp"

#include <cstring>

namespace stepwire {
namespace {

constexpr size_t kNameCharactersMax = 255;
// No struct of options will grow to this, so a larger size was never set.
constexpr size_t kOptionsBytesMax = 4096;

bool continues_a_character(char byte) noexcept { return (byte & 0xC0) == 0x80; }

}  // namespace

Status report(const Error& failure, stepwire_error* out) noexcept {
  if (!out) return failure.status;
  std::string_view text = failure.message;
  if (text.empty()) text = stepwire_status_name(failure.status);  // There was no memory for one.
  size_t length = text.copy(out->message, sizeof out->message - 1);
  while (length && length < text.size() && continues_a_character(text[length])) --length;
  out->message[length] = 0;
  return failure.status;
}

void refuse_null(const char* name) {
  throw Error(STEPWIRE_BAD_ARGUMENT, {name, " must not be NULL"});
}

void check_array(const void* items, size_t count, size_t item_bytes, size_t alignment,
                 const char* name) {
  if (!count) return;
  if (count > PTRDIFF_MAX / item_bytes) {
    throw Error(STEPWIRE_BAD_ARGUMENT, {name, " cannot have ", grouped(count), " items"});
  }
  if (reinterpret_cast<uintptr_t>(required(items, name)) % alignment) {
    throw Error(STEPWIRE_BAD_ARGUMENT,
                {name, " must start on a boundary of ", alignment, " bytes"});
  }
}

std::string_view checked_name(const char* name) {
  const std::string_view text = required(name, "the table's name");
  size_t characters = 0;
  for (const char byte : text) characters += !continues_a_character(byte);
  if (characters < 1 || characters > kNameCharactersMax) {
    throw Error(STEPWIRE_BAD_ARGUMENT, {"a table's name must have 1 to ", kNameCharactersMax,
                                        " characters, not ", characters});
  }
  return text;
}

// No struct has grown yet. Once one does, its earlier sizes must be accepted here, and
// stepwire_table_defaults must write no more than the caller's size.
void copy_options(const void* given, void* known, size_t known_size) {
  const size_t size = *static_cast<const size_t*>(given);
  if (size < known_size || size > kOptionsBytesMax) {
    throw Error(STEPWIRE_BAD_ARGUMENT,
                {"the options' size is ", size, "; set it to their sizeof, which is ", known_size});
  }
  const std::string_view later(static_cast<const char*>(given) + known_size, size - known_size);
  if (later.find_first_not_of('\0') != later.npos) {
    throw Error(STEPWIRE_UNSUPPORTED, {"an option is set that libstepwire ", stepwire_version(),
                                       " does not have; upgrade the library"});
  }
  std::memcpy(known, given, known_size);
}

}  // namespace stepwire

const char* stepwire_version() { return STEPWIRE_RELEASE; }
