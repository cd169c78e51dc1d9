#include "monitor/json_line.h"

#include <array>
#include <charconv>
#include <cmath>

#include "core/characters.h"

namespace halfstep::monitor {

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

}  // namespace halfstep::monitor
