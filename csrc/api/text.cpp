#include "api/text.hpp"

#include <charconv>
#include <cstdio>
#include <new>

namespace stepwire {
namespace {

template <class Number>
std::string digits_of(Number number) {
  char digits[32];
  return {digits, std::to_chars(digits, std::end(digits), number).ptr};
}

// Returns the length of the UTF-8 character at the start of `text`, or 0 if there is none.
size_t decode_character(std::string_view text, uint32_t* character) noexcept {
  const auto first = static_cast<uint8_t>(text[0]);
  const size_t length = first < 0x80   ? 1
                        : first < 0xC2 ? 0
                        : first < 0xE0 ? 2
                        : first < 0xF0 ? 3
                                       : 4;
  if (!length || length > text.size() || first > 0xF4) return 0;
  *character = length == 1 ? first : first & 0x7F >> length;
  for (size_t i = 1; i < length; ++i) {
    if ((text[i] & 0xC0) != 0x80) return 0;
    *character = *character << 6 | (text[i] & 0x3F);
  }
  return length;
}

// Control characters, line separators, and marks that reorder or hide text are unprintable.
bool is_unprintable(uint32_t c) noexcept {
  return c < 0x20 || (c >= 0x7F && c <= 0xA0) || (c >= 0x2000 && c <= 0x200F) ||
         (c >= 0x2028 && c <= 0x202F) || (c >= 0x205F && c <= 0x206F) || c == 0x61C || c == 0xFEFF;
}

// Quoting follows Python's repr(), so that a name reads alike in the messages of both languages.
void append_quoted(std::string_view text, std::string* out) {
  const bool has_single = text.find('\'') != text.npos, has_double = text.find('"') != text.npos;
  const char quote = has_single && !has_double ? '"' : '\'';
  *out += quote;
  while (!text.empty()) {
    uint32_t c = 0;
    const size_t length = decode_character(text, &c);
    char escape[12] = {'\\', text[0], 0};
    if (!length) c = static_cast<uint8_t>(text[0]);
    if (c == '\n' || c == '\r' || c == '\t') {
      escape[1] = c == '\n' ? 'n' : c == '\r' ? 'r' : 't';
    } else if (!length || is_unprintable(c)) {
      std::snprintf(escape, sizeof escape, c < 0x100 ? "\\x%02x" : "\\u%04x", c);
    } else if (text[0] != quote && text[0] != '\\') {
      escape[0] = 0;
    }
    *out += escape[0] ? std::string_view(escape) : text.substr(0, length);
    text.remove_prefix(length ? length : 1);
  }
  *out += quote;
}

}  // namespace

void Piece::append_to(std::string* out) const {
  switch (kind_) {
    case Kind::kText:
      *out += text_;
      return;
    case Kind::kQuoted:
      return append_quoted(text_, out);
    case Kind::kHex:
      for (const uint8_t byte : text_) {
        *out += "0123456789abcdef"[byte >> 4];
        *out += "0123456789abcdef"[byte & 15];
      }
      return;
    case Kind::kSigned:
      *out += digits_of(static_cast<int64_t>(integer_));
      return;
    case Kind::kUnsigned:
      *out += digits_of(integer_);
      return;
    case Kind::kGrouped: {
      std::string digits = digits_of(integer_);
      for (size_t at = digits.size(); at > 3;) digits.insert(at -= 3, 1, ',');
      *out += digits;
      return;
    }
    case Kind::kFloat:
      *out += digits_of(static_cast<float>(real_));
      return;
    case Kind::kDouble:
      *out += digits_of(real_);
      return;
  }
}

std::string concat(Pieces pieces) noexcept {
  try {
    std::string text;
    for (const Piece& piece : pieces) piece.append_to(&text);
    return text;
  } catch (const std::bad_alloc&) {
    return {};
  }
}

}  // namespace stepwire
