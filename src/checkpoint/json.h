// Reading JSON that may be damaged. Every flaw is a CheckpointError that says where it is.
#pragma once

#include <nlohmann/json.hpp>
#include <string>
#include <string_view>
#include <vector>

#include "core/portable.h"
#include "core/text.h"

namespace halfstep::checkpoint {

using Json = nlohmann::json;

inline constexpr int kMostNesting = 16;
inline constexpr std::size_t kMostItems = std::size_t{1} << 22;  ///< The limit for any list.

/// `file` names the source in errors.
inline Json parse_json(std::string_view text, const std::string& file) {
  require<CheckpointError>(!text.starts_with("\xFF\xFE") && !text.starts_with("\xFE\xFF"), "'",
                           file, "' is in UTF-16. Save it as UTF-8.");
  // The parser would take a zero byte for the end of the text.
  require<CheckpointError>(text.find('\0') == std::string_view::npos, "'", file,
                           "' is damaged: it has a zero byte.");
  int depth = 0;
  bool quoted = false;
  for (std::size_t i = 0; i < text.size(); ++i) {
    if (quoted && text[i] == '\\') {
      ++i;
    } else if (text[i] == '"') {
      quoted = !quoted;
    } else if (!quoted && (text[i] == '[' || text[i] == '{')) {
      require<CheckpointError>(++depth <= kMostNesting, "'", file, "' nests more than ",
                               kMostNesting, " deep.");
    } else if (!quoted && (text[i] == ']' || text[i] == '}') && depth > 0) {
      --depth;
    }
  }
  try {
    return Json::parse(text);
  } catch (const Json::exception& error) {
    throw CheckpointError(cat("'", file, "' is not valid JSON: ", shortened(error.what()), "."));
  }
}

/// Throws ArgumentError for text that is not UTF-8.
inline std::string print_json(const Json& value) {
  try {
    return value.dump();
  } catch (const Json::exception& error) {
    throw ArgumentError(cat("Names and notes in a checkpoint must be UTF-8: ", error.what()));
  }
}

/// A JSON value and its path, for error messages.
class Field {
 public:
  Field(const Json& value, const std::string& file) : value_(&value), file_(&file) {}

  [[nodiscard]] const Json& json() const { return *value_; }
  [[nodiscard]] bool has(const std::string& key) const {
    expect(value_->is_object(), "an object");
    const auto found = value_->find(key);
    return found != value_->end() && !found->is_null();
  }
  Field operator[](const std::string& key) const {
    if (!has(key)) fail(cat("lacks '", shortened(key), "'"));
    return {*this, value_->at(key), cat(where_.empty() ? "" : ".", shortened(key))};
  }
  [[nodiscard]] std::vector<Field> items(std::size_t most) const {
    expect(value_->is_array(), "a list");
    if (value_->size() > most) fail(cat("has more than ", most, " items"));
    std::vector<Field> all;
    all.reserve(value_->size());
    for (const Json& item : *value_) all.push_back({*this, item, cat("[", all.size(), "]")});
    return all;
  }
  [[nodiscard]] std::pair<Field, Field> pair() const {
    const auto both = items(2);
    expect(both.size() == 2, "two numbers");
    return {both[0], both[1]};
  }

  [[nodiscard]] const std::string& text() const {
    expect(value_->is_string(), "a text");
    return value_->get_ref<const std::string&>();
  }
  [[nodiscard]] bool flag() const {
    expect(value_->is_boolean(), "true or false");
    return value_->get<bool>();
  }
  /// False if the object lacks the key.
  [[nodiscard]] bool flag(const std::string& key) const { return has(key) && (*this)[key].flag(); }
  [[nodiscard]] double number() const {
    expect(value_->is_number(), "a number");
    return value_->get<double>();
  }
  /// A whole number from 0 to `most`.
  [[nodiscard]] i64 count(i64 most = i64{1} << 62) const {
    if (!value_->is_number_unsigned() || most < 0 || value_->get<u64>() > static_cast<u64>(most)) {
      fail(cat("must be a whole number from 0 to ", most));
    }
    return value_->get<i64>();
  }
  [[nodiscard]] u64 hex() const {
    const auto value = from_hex(text());
    expect(value.has_value(), "16 hexadecimal digits");
    return value.value_or(0);
  }

  void expect(bool holds, const char* what) const {
    if (!holds) fail(cat("must be ", what));
  }
  [[noreturn]] void fail(const std::string& flaw) const {
    throw CheckpointError(
        cat("In '", *file_, "', ", where_.empty() ? "the top" : where_, " ", flaw, "."));
  }

 private:
  Field(const Field& parent, const Json& value, const std::string& step)
      : value_(&value), file_(parent.file_), where_(parent.where_ + step) {}

  const Json* value_;
  const std::string* file_;
  std::string where_;
};

}  // namespace halfstep::checkpoint
