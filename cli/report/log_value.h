// A log line as parsed by nlohmann-json, and typed access to its values.
#pragma once

#include <cmath>
#include <nlohmann/json.hpp>
#include <optional>

#include "core/text.h"
#include "words.h"

namespace halfstep::cli::report {

/// An error in one line of a log. The reader adds the line number.
class LineError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// An object's members in file order. The parser appends them, whereas with `ordered_json` it
/// would search for each key, which takes quadratic time on a line with many logged values.
template <class Key, class Item, class...>
struct Members : std::vector<std::pair<Key, Item>> {
  using key_type = Key;
  using mapped_type = Item;
  using key_compare = std::equal_to<>;
  Members() { this->reserve(10); }  // A step line has about this many keys.
  Item& operator[](const Key& key) { return this->emplace_back(key, nullptr).second; }
};
using LogJson = nlohmann::basic_json<Members>;

/// A view of a value in a parsed line. Asking for a type that it does not have throws LineError.
struct Value {
  [[nodiscard]] std::vector<Value> items() const {
    expect(json->is_array(), "a list");
    std::vector<Value> all;
    for (const LogJson& item : *json) all.push_back({&item, key});
    return all;
  }
  [[nodiscard]] std::vector<Value> members() const {
    expect(json->is_object(), "an object");
    std::vector<Value> all;
    for (const auto& [name, item] : json->get_ref<const LogJson::object_t&>())
      all.push_back({&item, name});
    return all;
  }
  /// The named member, or nothing if it is absent or null.
  [[nodiscard]] std::optional<Value> find(std::string_view name) const {
    expect(json->is_object(), "an object");
    for (const auto& [known, item] : json->get_ref<const LogJson::object_t&>()) {
      if (known == name && !item.is_null()) return Value{&item, known};
    }
    return std::nullopt;
  }
  Value operator[](std::string_view name) const {
    const auto found = find(name);
    require<LineError>(found.has_value(), "'", name, "' is missing");
    return *found;
  }

  [[nodiscard]] bool is_null() const { return json->is_null(); }
  [[nodiscard]] bool flag() const {
    expect(json->is_boolean(), "true or false");
    return json->get<bool>();
  }
  /// The strings "NaN", "Infinity" and "-Infinity" count as numbers.
  [[nodiscard]] double number() const {
    if (json->is_number()) return json->get<double>();
    const std::string_view word = json->is_string() ? text() : "";
    if (word == "NaN") return NAN;
    expect(word == "Infinity" || word == "-Infinity", "a number");
    return word == "Infinity" ? HUGE_VAL : -HUGE_VAL;
  }
  [[nodiscard]] std::int64_t count() const {
    const double n = json->is_number() ? number() : -1;
    expect(n >= 0 && n <= 1e15 && n == std::floor(n), "a whole number from 0 to 10^15");
    return static_cast<std::int64_t>(n);
  }
  [[nodiscard]] std::string_view text() const {
    expect(json->is_string(), "a text");
    return json->get_ref<const std::string&>();
  }
  void expect(bool holds, const char* what) const {
    if (holds) return;
    throw LineError(key.empty() ? cat("expected ", what)
                                : cat("expected ", what, " in '", clipped(key), "'"));
  }

  const LogJson* json;
  std::string_view key{};  ///< The value's key in its object. An item of a list has the list's key.
};

}  // namespace halfstep::cli::report
