#include "tape.h"

#include <array>
#include <cmath>
#include <nlohmann/json.hpp>

#include "core/text.h"
#include "words.h"

namespace halfstep::cli::report {
namespace {

using Type = Tape::Type;

/// Takes the parser's events for one line.
class Recorder {
 public:
  Recorder(Tape& tape, std::size_t bytes) : tape_(tape), line_(tape.lines.back()), bytes_(bytes) {}

  bool null() { return add(Type::null); }
  bool boolean(bool value) { return add(Type::flag, value ? 1 : 0); }
  bool number_integer(std::int64_t value) { return add(Type::number, static_cast<double>(value)); }
  bool number_unsigned(std::uint64_t value) {
    return add(Type::number, static_cast<double>(value));
  }
  bool number_float(double value, const std::string& /*text*/) { return add(Type::number, value); }
  bool string(const std::string& text) { return add(Type::text, 0, keep(text)); }
  bool binary(const nlohmann::json::binary_t& /*bytes*/) { return false; }
  bool key(const std::string& text) {
    key_ = keep(text);
    return true;
  }
  bool start_object(std::size_t /*size*/) { return open(Type::object); }
  bool start_array(std::size_t /*size*/) { return open(Type::list); }
  bool end_object() { return close(); }
  bool end_array() { return close(); }
  bool parse_error(std::size_t column, const std::string& /*token*/,
                   const std::exception& /*error*/) {
    line_.cut = column > bytes_ && depth_ > 0;
    line_.flaw = line_.cut ? "it is cut short" : cat("it is not valid JSON at column ", column);
    return false;
  }

 private:
  Tape::Text keep(const std::string& text) {
    const auto begin = static_cast<std::uint32_t>(tape_.letters.size());
    tape_.letters += text;
    return {begin, static_cast<std::uint32_t>(text.size())};
  }
  bool add(Type type, double number = 0, Tape::Text text = {}) {
    tape_.nodes.push_back({type, 1, key_, text, number});
    return true;
  }
  bool open(Type type) {
    if (depth_ == open_.size()) {
      line_.flaw = cat("it nests more than ", open_.size(), " deep");
      return false;
    }
    open_[depth_++] = tape_.nodes.size();
    return add(type);
  }
  bool close() {
    const std::size_t index = open_[--depth_];
    tape_.nodes[index].span = static_cast<std::uint32_t>(tape_.nodes.size() - index);
    key_ = tape_.nodes[index].key;
    return true;
  }

  Tape& tape_;
  Tape::Line& line_;
  std::size_t bytes_;
  Tape::Text key_;
  std::array<std::size_t, 16> open_{};
  std::size_t depth_ = 0;
};

bool record(Tape& tape, std::int64_t number, std::string_view line) {
  tape.lines.push_back({number, tape.nodes.size(), {}, false});
  Recorder recorder(tape, line.size());
  return nlohmann::json::sax_parse(line.data(), line.data() + line.size(), &recorder);
}

}  // namespace

void Tape::add(std::int64_t number, std::string_view line) {
  // The parser would take it for the end.
  if (line.find('\0') != std::string_view::npos) {
    lines.push_back({number, 0, "it has a zero byte", false});
  } else if (!record(*this, number, line)) {
    // A name that is not UTF-8 should not cost the whole report.
    nodes.resize(lines.back().root);
    lines.pop_back();
    record(*this, number, as_utf8(line));
  }
}

void Value::expect(bool holds, const char* what) const {
  if (holds) return;
  throw Flaw(key().empty() ? cat("expected ", what)
                           : cat("expected ", what, " in '", clipped(key()), "'"));
}

Value::Items Value::items() const {
  expect(node_->type == Type::list, "a list");
  return {{tape_, node_ + 1}, {tape_, node_ + node_->span}};
}

Value::Items Value::members() const {
  expect(node_->type == Type::object, "an object");
  return {{tape_, node_ + 1}, {tape_, node_ + node_->span}};
}

std::optional<Value> Value::find(std::string_view name) const {
  for (const Value member : members()) {
    if (member.key() == name && !member.is_null()) return member;
  }
  return std::nullopt;
}

Value Value::operator[](std::string_view name) const {
  const auto found = find(name);
  require<Flaw>(found.has_value(), "'", name, "' is missing");
  return *found;
}

bool Value::flag() const {
  expect(node_->type == Type::flag, "true or false");
  return node_->number != 0;
}

double Value::number() const {
  if (node_->type == Type::number) return node_->number;
  const std::string_view word = letters(node_->text);
  if (word == "NaN") return NAN;
  expect(word == "Infinity" || word == "-Infinity", "a number");
  return word == "Infinity" ? HUGE_VAL : -HUGE_VAL;
}

std::int64_t Value::count() const {
  const double n = node_->number;
  expect(node_->type == Type::number && n >= 0 && n <= 1e15 && n == std::floor(n),
         "a whole number from 0 to 10^15");
  return static_cast<std::int64_t>(n);
}

std::string_view Value::text() const {
  expect(node_->type == Type::text, "a text");
  return letters(node_->text);
}

}  // namespace halfstep::cli::report
