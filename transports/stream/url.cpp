#include "transports/stream/url.hpp"

#include <algorithm>
#include <bit>
#include <charconv>

namespace stepwire {
namespace {

// Removes from `text` what comes before the first `separator`, with that separator, and returns it.
std::string_view take_until(std::string_view* text, std::string_view separator) noexcept {
  const std::string_view taken = text->substr(0, text->find(separator));
  text->remove_prefix(std::min(text->size(), taken.size() + separator.size()));
  return taken;
}

// A URL that was read from a file or a variable often keeps a line end.
std::string_view trimmed(std::string_view text) noexcept {
  constexpr std::string_view kSpace = " \t\r\n";
  text.remove_prefix(std::min(text.find_first_not_of(kSpace), text.size()));
  return text.substr(0, text.find_last_not_of(kSpace) + 1);
}

std::string percent_decoded(std::string_view text) {
  std::string decoded;
  for (size_t at = 0; at < text.size(); ++at) {
    const bool may_be_escape = text[at] == '%' && at + 2 < text.size();
    if (const auto byte = may_be_escape ? parse_digits(text.substr(at + 1, 2), 16) : std::nullopt) {
      decoded += static_cast<char>(*byte);
      at += 2;
    } else {
      decoded += text[at] == '+' ? ' ' : text[at];
    }
  }
  return decoded;
}

}  // namespace

std::string lower_case(std::string_view text) {
  std::string lower(text);
  for (char& c : lower) c += c >= 'A' && c <= 'Z' ? 'a' - 'A' : 0;
  return lower;
}

std::optional<uint64_t> parse_digits(std::string_view text, int base) noexcept {
  uint64_t value = 0;
  const auto [end, failure] = std::from_chars(text.data(), text.data() + text.size(), value, base);
  if (failure != std::errc() || end != text.data() + text.size()) return std::nullopt;
  return value;
}

std::string Url::scheme_of(std::string_view text) {
  text = trimmed(text);
  return text.find("://") == text.npos ? "" : lower_case(take_until(&text, "://"));
}

Url::Url(std::string_view text, const char* form, std::initializer_list<const char*> options)
    : text_(trimmed(text)), form_(form) {
  std::string_view fragment = text_;
  take_until(&fragment, "://");
  std::string_view query = take_until(&fragment, "#");
  std::string_view path = take_until(&query, "?");
  authority_ = take_until(&path, "/");
  const bool has_user = authority_.find('@') != authority_.npos;
  if (authority_.empty() || has_user || !path.empty() || !fragment.empty()) throw malformed();

  while (!query.empty()) {
    std::string_view value = take_until(&query, "&");
    if (value.empty()) continue;
    const std::string name = percent_decoded(take_until(&value, "="));
    if (std::find(options.begin(), options.end(), name) == options.end()) {
      std::string known;
      for (const char* each : options) known += concat({known.empty() ? "" : ", ", each});
      throw Error(STEPWIRE_BAD_ARGUMENT,
                  {in_quotes(text_), " has the unknown option ", in_quotes(name), "; it takes ",
                   known.empty() ? "no options" : known});
    }
    options_.emplace_back(name, percent_decoded(value));
  }
}

Error Url::malformed() const {
  return {STEPWIRE_BAD_ARGUMENT, {in_quotes(text_), " should look like ", form_}};
}

std::optional<std::string> Url::option(std::string_view name) const {
  std::optional<std::string> last;
  for (const auto& [given, value] : options_) {
    if (given == name) last = value;
  }
  return last;
}

std::optional<uint32_t> Url::number(std::string_view name, uint32_t low, uint32_t high) const {
  const auto text = option(name);
  if (!text) return std::nullopt;
  if (const auto value = parse_digits(*text); value && *value >= low && *value <= high)
    return *value;
  throw Error(STEPWIRE_BAD_ARGUMENT,
              {name, " in ", in_quotes(text_), " must be a number from ", low, " to ", high});
}

std::optional<uint32_t> Url::power_of_two(std::string_view name, uint32_t low,
                                          uint32_t high) const {
  const auto text = option(name);
  if (!text) return std::nullopt;
  const uint64_t value = parse_digits(*text).value_or(0);
  if (value >= low && value <= high && std::has_single_bit(value)) return value;
  throw Error(STEPWIRE_BAD_ARGUMENT,
              {name, " in ", in_quotes(text_), " must be a power of two from ", low, " to ", high});
}

}  // namespace stepwire
