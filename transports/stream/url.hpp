#pragma once

#include <optional>
#include <vector>

#include "api/error.hpp"

namespace stepwire {

// A URL of a built-in transport: SCHEME://AUTHORITY?NAME=VALUE&... Whatever is wrong with it is
// thrown as STEPWIRE_BAD_ARGUMENT.
class Url {
 public:
  // `form` says what the URL should look like, and `options` are the names that it may have.
  Url(std::string_view text, const char* form, std::initializer_list<const char*> options);

  // Returns the scheme in lower case, or nothing if the text has none.
  static std::string scheme_of(std::string_view text);

  const std::string& text() const noexcept { return text_; }
  const std::string& authority() const noexcept { return authority_; }
  Error malformed() const;

  std::optional<std::string> option(std::string_view name) const;
  std::optional<uint32_t> number(std::string_view name, uint32_t low, uint32_t high) const;
  std::optional<uint32_t> power_of_two(std::string_view name, uint32_t low, uint32_t high) const;

 private:
  std::string text_, authority_;
  const char* form_;
  std::vector<std::pair<std::string, std::string>> options_;
};

std::string lower_case(std::string_view text);
// Returns the value of a text that is all digits.
std::optional<uint64_t> parse_digits(std::string_view text, int base = 10) noexcept;

}  // namespace stepwire
