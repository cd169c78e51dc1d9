#include "log_value.h"

#include <cmath>

#include "core/text.h"
#include "words.h"

namespace halfstep::cli::report {

LogJson parse_line(std::string_view line) {
  // The parser stops at a zero byte, and has no limit on depth.
  require<LineError>(line.find('\0') == std::string_view::npos, "it has a zero byte");
  constexpr int kMaxDepth = 16;
  int depth = 0;
  bool quoted = false;
  for (std::size_t i = 0; i < line.size(); ++i) {
    const char c = line[i];
    if (c == '\\') ++i;
    if (c == '"') quoted = !quoted;
    if (!quoted) depth += int{c == '[' || c == '{'} - int{c == ']' || c == '}'};
    require<LineError>(depth <= kMaxDepth, "it nests more than ", kMaxDepth, " deep");
  }
  const std::string text = as_utf8(line);
  try {
    return LogJson::parse(text);
  } catch (const LogJson::parse_error& error) {
    if (error.byte > text.size() && depth > 0) throw TruncatedLine();
    throw LineError(cat("it is not valid JSON at column ", error.byte));
  } catch (const LogJson::out_of_range&) {
    throw LineError("it is not valid JSON: a number is too large");
  }
}

void Value::expect(bool holds, const char* what) const {
  if (holds) return;
  throw LineError(key.empty() ? cat("expected ", what)
                              : cat("expected ", what, " in '", clipped(key), "'"));
}

std::vector<Value> Value::items() const {
  expect(json->is_array(), "a list");
  std::vector<Value> all;
  for (const LogJson& item : *json) all.push_back({&item, key});
  return all;
}

std::vector<Value> Value::members() const {
  expect(json->is_object(), "an object");
  std::vector<Value> all;
  for (const auto& [name, item] : json->get_ref<const LogJson::object_t&>())
    all.push_back({&item, name});
  return all;
}

std::optional<Value> Value::find(std::string_view name) const {
  expect(json->is_object(), "an object");
  for (const auto& [known, item] : json->get_ref<const LogJson::object_t&>()) {
    if (known == name && !item.is_null()) return Value{&item, known};
  }
  return std::nullopt;
}

Value Value::operator[](std::string_view name) const {
  const auto found = find(name);
  require<LineError>(found.has_value(), "'", name, "' is missing");
  return *found;
}

bool Value::flag() const {
  expect(json->is_boolean(), "true or false");
  return json->get<bool>();
}

double Value::number() const {
  if (json->is_number()) return json->get<double>();
  const std::string_view word = json->is_string() ? text() : "";
  if (word == "NaN") return NAN;
  expect(word == "Infinity" || word == "-Infinity", "a number");
  return word == "Infinity" ? HUGE_VAL : -HUGE_VAL;
}

std::int64_t Value::count() const {
  const double n = json->is_number() ? number() : -1;
  expect(n >= 0 && n <= 1e15 && n == std::floor(n), "a whole number from 0 to 10^15");
  return static_cast<std::int64_t>(n);
}

std::string_view Value::text() const {
  expect(json->is_string(), "a text");
  return json->get_ref<const std::string&>();
}

}  // namespace halfstep::cli::report
