#include "words.h"

#include <algorithm>
#include <cmath>

#include "../terminal.h"
#include "core/text.h"
#include "log_value.h"

namespace halfstep::cli::report {

std::string as_utf8(std::string_view text) {
  if (std::ranges::all_of(text, [](char c) { return (c & 0x80) == 0; })) return std::string(text);
  return LogJson::parse(LogJson(text).dump(-1, ' ', false, LogJson::error_handler_t::replace))
      .get<std::string>();
}

std::string clipped(std::string_view text, std::size_t bytes) {
  if (text.size() <= bytes) return std::string(text);
  while (bytes > 0 && (text[bytes] & 0xC0) == 0x80) --bytes;
  return cat(text.substr(0, bytes), "…");
}

std::string escaped(std::string_view text) {
  std::string html;
  for (const char c : printable(as_utf8(text))) {
    if (c == '&' || c == '<' || c == '>' || c == '"') {
      html += cat("&#", int{c}, ";");
    } else {
      html += c;
    }
  }
  return html;
}

std::string brief(double value, int digits) {
  if (std::isnan(value)) return "NaN";
  if (std::isinf(value)) return value > 0 ? "inf" : "-inf";
  if (std::abs(value) >= std::pow(10, digits) - 0.5 && std::abs(value) < 1e8)
    return fixed(value, 0);
  const std::string text = roughly(value, digits);
  const std::size_t e = text.find('e');
  return e == std::string::npos ? text : cat(text.substr(0, e + 1), std::stoi(text.substr(e + 1)));
}

std::string with_commas(std::int64_t count) {
  std::string text = cat(count);
  for (std::size_t end = text.size(); end > 3; end -= 3) text.insert(end - 3, 1, ',');
  return text;
}

std::string plural(std::int64_t count, std::string_view noun) {
  return cat(with_commas(count), " ", noun, count == 1 ? "" : "s");
}

std::string duration(double seconds) {
  if (seconds >= 7200) return brief(seconds / 3600) + " h";
  if (seconds >= 120) return brief(seconds / 60) + " min";
  if (seconds >= 1 || seconds == 0) return brief(seconds) + " s";
  return seconds >= 1e-3 ? brief(seconds * 1e3) + " ms" : brief(seconds * 1e6) + " µs";
}

std::string steps_between(std::int64_t first, std::int64_t last) {
  return first == last ? "step " + with_commas(first)
                       : cat("steps ", with_commas(first), " to ", with_commas(last));
}

}  // namespace halfstep::cli::report
