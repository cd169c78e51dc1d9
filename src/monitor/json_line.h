// Writes one line of strict JSON. A step makes one, so it builds no tree.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <type_traits>

#include "core/portable.h"

namespace halfstep::monitor {

class JsonLine {
 public:
  /// Starts the object with its "type" and "step".
  JsonLine(std::string_view type, i64 step);

  /// The next value is this member's.
  JsonLine& key(std::string_view name);
  /// Bytes that are not UTF-8 become U+FFFD.
  JsonLine& value(std::string_view text);
  /// NaN and the infinities become the texts "NaN", "Infinity" and "-Infinity".
  template <class T>
    requires std::is_arithmetic_v<T>
  JsonLine& value(T number) {
    if constexpr (std::is_same_v<T, bool>) return word(number ? "true" : "false");
    if constexpr (std::is_integral_v<T>) return word(std::to_string(number));
    return real(static_cast<double>(number), 0);
  }
  JsonLine& value(std::optional<double> number) { return number ? real(*number, 0) : word("null"); }
  /// With this many significant digits. 0 gives as many as it takes to read it back.
  JsonLine& real(double number, int digits);
  template <class T>
  JsonLine& add(std::string_view name, const T& given) {
    return key(name).value(given);
  }
  /// `bracket` is '{' or '['.
  JsonLine& open(char bracket);
  JsonLine& close();

  /// Closed, with its line feed.
  [[nodiscard]] std::string text() const { return text_ + "}\n"; }

 private:
  JsonLine& word(std::string_view word);

  std::string text_ = "{";
  std::string closers_;
};

}  // namespace halfstep::monitor
