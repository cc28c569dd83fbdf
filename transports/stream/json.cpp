#include "transports/stream/json.hpp"

#include "transports/stream/url.hpp"

namespace stepwire {

// Reads JSON from the front of a text, as RFC 8259 defines it.
class JsonObject::Parser {
 public:
  Parser(const JsonObject& owner, std::string_view text) noexcept : owner_(owner), rest_(text) {}

  // Calls visit(name, value) for each field of an object.
  template <class Visit>
  void object(Visit visit) {
    sequence('{', '}', [&] {
      std::string name = string();
      expect(':');
      visit(std::move(name), value());
    });
  }

  template <class Visit>
  void array(Visit visit) {
    sequence('[', ']', [&] { visit(value()); });
  }

  std::string string() {
    expect('"');
    std::string text;
    while (!take("\"")) {
      if (rest_.empty() || static_cast<uint8_t>(rest_[0]) < ' ') throw malformed();
      take("\\") ? append_escaped(&text) : void(text += advance(1));
    }
    return text;
  }

  void expect_end() {
    skip_space();
    if (!rest_.empty()) throw malformed();
  }

 private:
  static constexpr int kDepthMax = 32;  // Deeper nesting would only serve to exhaust the stack.

  template <class Item>
  void sequence(char open, char close, Item item) {
    expect(open);
    if (++depth_ > kDepthMax) throw owner_.invalid({"it is nested too deeply"});
    skip_space();
    if (!rest_.starts_with(close)) {
      do item();
      while (skip_space(), take(","));
    }
    expect(close);
    --depth_;
  }

  // Passes over a value, and returns its text.
  std::string_view value() {
    skip_space();
    const char* const start = rest_.data();
    if (rest_.starts_with('{')) {
      object([](const std::string&, std::string_view) {});
    } else if (rest_.starts_with('[')) {
      array([](std::string_view) {});
    } else if (rest_.starts_with('"')) {
      string();
    } else if (!take("null") && !take("true") && !take("false")) {
      skip_number();
    }
    return {start, rest_.data()};
  }

  void skip_number() {
    take("-");
    if (!take("0")) skip_digits();
    if (take(".")) skip_digits();
    if (!take("e") && !take("E")) return;
    if (!take("+")) take("-");
    skip_digits();
  }

  void skip_digits() {
    if (advance(rest_.find_first_not_of("0123456789")).empty()) throw malformed();
  }

  void append_escaped(std::string* text) {
    constexpr std::string_view kLetters = "\"\\/bfnrt", kMeanings = "\"\\/\b\f\n\r\t";
    if (!take("u")) {
      const size_t which = rest_.empty() ? kLetters.npos : kLetters.find(advance(1));
      if (which == kLetters.npos) throw malformed();
      *text += kMeanings[which];
      return;
    }
    uint32_t character = code_unit();
    if (character >> 11 == 0xD800 >> 11) {
      const uint32_t low = character < 0xDC00 && take("\\u") ? code_unit() : 0;
      if (low >> 10 != 0xDC00 >> 10) throw malformed();
      character = 0x10000 + ((character & 0x3FF) << 10 | (low & 0x3FF));
    }
    // In UTF-8, the first byte says how many follow, and each of those carries six bits.
    const int following = (character >= 0x80) + (character >= 0x800) + (character >= 0x10000);
    *text += static_cast<char>((following ? 0xFF80 >> following : 0) | character >> 6 * following);
    for (int i = following; i--;) *text += static_cast<char>(0x80 | (character >> 6 * i & 0x3F));
  }

  uint32_t code_unit() {
    const auto unit = rest_.size() < 4 ? std::nullopt : parse_digits(advance(4), 16);
    if (!unit) throw malformed();
    return *unit;
  }

  std::string_view advance(size_t count) noexcept {
    const std::string_view passed = rest_.substr(0, count);
    rest_.remove_prefix(passed.size());
    return passed;
  }
  bool take(std::string_view token) noexcept {
    return rest_.starts_with(token) && !advance(token.size()).empty();
  }
  void skip_space() noexcept { advance(rest_.find_first_not_of(" \t\r\n")); }
  void expect(char token) {
    skip_space();
    if (!take({&token, 1})) throw malformed();
  }
  Error malformed() const {
    return owner_.invalid({"its JSON is malformed at byte ", rest_.data() - owner_.text_.data()});
  }

  const JsonObject& owner_;
  std::string_view rest_;
  int depth_ = 0;
};

JsonObject::JsonObject(std::string text, const char* kind) : text_(std::move(text)), kind_(kind) {
  Parser parser(*this, text_);
  parser.object([&](std::string name, std::string_view value) {
    fields_.emplace_back(std::move(name), value);
  });
  parser.expect_end();
}

std::string_view JsonObject::find(std::string_view name) const noexcept {
  std::string_view last;
  for (const auto& [given, value] : fields_) {
    if (given == name) last = value;
  }
  return last == "null" ? "" : last;
}

uint64_t JsonObject::number(std::string_view name, uint64_t low, uint64_t high) const {
  if (const auto value = parse_digits(find(name)); value && *value >= low && *value <= high)
    return *value;
  throw invalid({"`", name, "` must be a whole number from ", low, " to ", high});
}

std::string JsonObject::string(std::string_view name) const {
  if (!find(name).starts_with('"')) throw invalid({"`", name, "` must be a string"});
  return Parser(*this, find(name)).string();
}

bool JsonObject::flag(std::string_view name) const {
  if (find(name) != "true" && find(name) != "false")
    throw invalid({"`", name, "` must be true or false"});
  return find(name) == "true";
}

bool JsonObject::lists(std::string_view name, uint64_t number) const {
  if (!find(name).starts_with('[')) throw invalid({"`", name, "` must be an array"});
  bool listed = false;
  Parser(*this, find(name)).array([&](std::string_view item) {
    listed |= parse_digits(item) == number;
  });
  return listed;
}

Error JsonObject::invalid(Pieces why) const {
  return {STEPWIRE_BAD_REQUEST, {"not a valid ", kind_, " message: ", concat(why)}};
}

std::string json_string(std::string_view text) {
  std::string json = "\"";
  for (const char& c : text) {
    const bool is_plain = static_cast<uint8_t>(c) >= ' ' && c != '"' && c != '\\';
    json += is_plain ? std::string(1, c) : concat({"\\u00", in_hex({&c, 1})});
  }
  return json + '"';
}

}  // namespace stepwire
