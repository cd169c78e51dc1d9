#include "health/json_line.h"

#include <array>
#include <charconv>
#include <cmath>

namespace halfstep::health {
namespace {

/// Of the UTF-8 character at the start of `text`. 0 if there is none.
std::size_t character_bytes(std::string_view text) {
  const auto at = [text](std::size_t i) { return static_cast<u8>(text[i]); };
  const u8 lead = at(0);
  const std::size_t size = lead < 0x80   ? 1
                           : lead < 0xC2 ? 0
                           : lead < 0xE0 ? 2
                           : lead < 0xF0 ? 3
                                         : 4;
  if (size < 2) return size;
  if (lead > 0xF4 || text.size() < size) return 0;
  for (std::size_t i = 1; i < size; ++i) {
    if ((at(i) & 0xC0) != 0x80) return 0;
  }
  const bool too_long = (lead == 0xE0 && at(1) < 0xA0) || (lead == 0xF0 && at(1) < 0x90);
  const bool no_character = (lead == 0xED && at(1) >= 0xA0) || (lead == 0xF4 && at(1) >= 0x90);
  return too_long || no_character ? 0 : size;
}

}  // namespace

JsonLine::JsonLine(std::string_view type, i64 step) {
  text_.reserve(320);
  add("type", type).add("step", step);
}

JsonLine& JsonLine::word(std::string_view word) {
  const char last = text_.back();
  if (last != '{' && last != '[' && last != ':') text_ += ',';
  text_ += word;
  return *this;
}

JsonLine& JsonLine::key(std::string_view name) {
  value(name);
  text_ += ':';
  return *this;
}

JsonLine& JsonLine::value(std::string_view text) {
  constexpr std::string_view kDigits = "0123456789abcdef";
  word("\"");
  while (!text.empty()) {
    const std::size_t size = character_bytes(text);
    const auto first = static_cast<u8>(text[0]);
    if (size == 0) {
      text_ += "\\ufffd";
    } else if (first == '\n') {
      text_ += "\\n";
    } else if (first < 0x20) {
      text_ += {'\\', 'u', '0', '0', kDigits[first >> 4], kDigits[first & 15]};
    } else {
      if (first == '"' || first == '\\') text_ += '\\';
      text_ += text.substr(0, size);
    }
    text.remove_prefix(larger<std::size_t>(size, 1));
  }
  text_ += '"';
  return *this;
}

JsonLine& JsonLine::real(double number, int digits) {
  if (std::isnan(number)) return value("NaN");
  if (std::isinf(number)) return value(number > 0 ? "Infinity" : "-Infinity");
  std::array<char, 32> text{};
  const auto written = digits == 0 ? std::to_chars(text.begin(), text.end(), number)
                                   : std::to_chars(text.begin(), text.end(), number,
                                                   std::chars_format::general, digits);
  return word({text.begin(), written.ptr});
}

JsonLine& JsonLine::open(char bracket) {
  closers_ += bracket == '{' ? '}' : ']';
  return word({&bracket, 1});
}

JsonLine& JsonLine::close() {
  text_ += closers_.back();
  closers_.pop_back();
  return *this;
}

}  // namespace halfstep::health
