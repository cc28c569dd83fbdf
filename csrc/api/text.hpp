// Builds the text of messages.
#pragma once

#include <concepts>
#include <cstdint>
#include <initializer_list>
#include <string>
#include <string_view>

namespace stepwire {

// One piece of a message. It borrows its text, so it must not outlive the expression that made it.
class Piece {
 public:
  Piece(std::string_view text) noexcept : kind_(Kind::kText), text_(text) {}
  Piece(const char* text) noexcept : Piece(std::string_view(text)) {}
  Piece(const std::string& text) noexcept : Piece(std::string_view(text)) {}
  template <std::integral Integer>
  Piece(Integer number) noexcept
      : kind_(std::signed_integral<Integer> ? Kind::kSigned : Kind::kUnsigned), integer_(number) {}
  Piece(float number) noexcept : kind_(Kind::kFloat), real_(number) {}
  Piece(double number) noexcept : kind_(Kind::kDouble), real_(number) {}

  void append_to(std::string* out) const;

 private:
  enum class Kind { kText, kQuoted, kHex, kSigned, kUnsigned, kGrouped, kFloat, kDouble };

  friend Piece grouped(uint64_t number) noexcept;
  friend Piece in_quotes(std::string_view text) noexcept;
  friend Piece in_hex(std::string_view bytes) noexcept;
  Piece(Kind kind, std::string_view text, uint64_t integer) noexcept
      : kind_(kind), text_(text), integer_(integer) {}

  Kind kind_;
  std::string_view text_;
  uint64_t integer_ = 0;
  double real_ = 0;
};

// A number with commas between its thousands.
inline Piece grouped(uint64_t number) noexcept { return {Piece::Kind::kGrouped, {}, number}; }
// A user's text in quotes, with whatever could steer a terminal or forge a log's line escaped.
inline Piece in_quotes(std::string_view text) noexcept { return {Piece::Kind::kQuoted, text, 0}; }
inline Piece in_hex(std::string_view bytes) noexcept { return {Piece::Kind::kHex, bytes, 0}; }

using Pieces = std::initializer_list<Piece>;

// The result is empty when memory is short, so that reporting a failure cannot itself fail.
std::string concat(Pieces pieces) noexcept;

}  // namespace stepwire
