// The JSON of a hello and of a set-up: one short object. It is read here because the library may
// depend on nothing that pip cannot bring.
#pragma once

#include <optional>
#include <vector>

#include "api/error.hpp"

namespace stepwire {

// Whatever is wrong with the text or a field is thrown as STEPWIRE_BAD_REQUEST. A field that is
// null counts as absent, and one that nobody asks for may hold any JSON.
class JsonObject {
 public:
  // `kind` names the message in errors.
  JsonObject(std::string text, const char* kind);
  JsonObject(const JsonObject&) = delete;

  bool has(std::string_view name) const noexcept { return !find(name).empty(); }
  // These require the field.
  uint64_t number(std::string_view name, uint64_t low, uint64_t high) const;
  std::string string(std::string_view name) const;
  bool flag(std::string_view name) const;
  // Whether the field is an array that has this number.
  bool lists(std::string_view name, uint64_t number) const;

  Error invalid(Pieces why) const;

 private:
  class Parser;

  std::string_view find(std::string_view name) const noexcept;

  const std::string text_;
  const char* const kind_;
  std::vector<std::pair<std::string, std::string_view>> fields_;  // The values are still JSON.
};

// The text as a JSON string.
std::string json_string(std::string_view text);

}  // namespace stepwire
