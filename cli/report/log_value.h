// A log line as parsed by nlohmann-json, and typed access to its values.
#pragma once

#include <nlohmann/json.hpp>
#include <optional>

namespace halfstep::cli::report {

/// An error in one line of a log. The reader adds the line number.
class LineError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// The line is valid JSON as far as it goes, but ends early.
class TruncatedLine : public LineError {
 public:
  TruncatedLine() : LineError("it is cut short") {}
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

/// Throws LineError. Bytes that are not UTF-8 are read as U+FFFD.
LogJson parse_line(std::string_view line);

/// A view of a value in a parsed line. Asking for a type that it does not have throws LineError.
struct Value {
  [[nodiscard]] std::vector<Value> items() const;
  [[nodiscard]] std::vector<Value> members() const;
  /// The named member, or nothing if it is absent or null.
  [[nodiscard]] std::optional<Value> find(std::string_view name) const;
  Value operator[](std::string_view name) const;

  [[nodiscard]] bool is_null() const { return json->is_null(); }
  [[nodiscard]] bool flag() const;
  /// The strings "NaN", "Infinity" and "-Infinity" count as numbers.
  [[nodiscard]] double number() const;
  [[nodiscard]] std::int64_t count() const;
  [[nodiscard]] std::string_view text() const;
  void expect(bool holds, const char* what) const;

  const LogJson* json;
  std::string_view key{};  ///< The value's key in its object. An item of a list has the list's key.
};

}  // namespace halfstep::cli::report
