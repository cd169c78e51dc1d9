// Lines of JSON, parsed into one flat list. A tree for each line would cost several times as much.
#pragma once

#include <cstdint>
#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

namespace halfstep::cli::report {

/// What is wrong with a line. The reader adds which line it is.
class Flaw : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

struct Tape {
  enum class Type : std::uint8_t { null, flag, number, text, list, object };

  /// A part of `letters`.
  struct Text {
    std::uint32_t begin = 0;
    std::uint32_t size = 0;
  };

  /// The items of a list or an object follow it.
  struct Node {
    Type type;
    std::uint32_t span;  ///< How many nodes it takes, with its items.
    Text key;
    Text text;
    double number;
  };

  struct Line {
    std::int64_t number;
    std::size_t root;
    std::string flaw;  ///< Empty if it is JSON.
    bool cut;          ///< Its only flaw is that it ends early.
  };

  void add(std::int64_t number, std::string_view line);

  std::vector<Line> lines;
  std::vector<Node> nodes;
  std::string letters;
};

/// A value on a tape. Asking for a type that it does not have throws Flaw.
class Value {
 public:
  Value(const Tape& tape, std::size_t index) : tape_(&tape), node_(&tape.nodes[index]) {}

  struct Items;
  [[nodiscard]] Items items() const;
  [[nodiscard]] Items members() const;
  /// Nothing if it is absent or null.
  [[nodiscard]] std::optional<Value> find(std::string_view name) const;
  Value operator[](std::string_view name) const;

  /// An item of a list has the list's.
  [[nodiscard]] std::string_view key() const { return letters(node_->key); }
  [[nodiscard]] bool is_null() const { return node_->type == Tape::Type::null; }
  [[nodiscard]] bool flag() const;
  /// Also from "NaN", "Infinity" and "-Infinity".
  [[nodiscard]] double number() const;
  [[nodiscard]] std::int64_t count() const;
  [[nodiscard]] std::string_view text() const;
  void expect(bool holds, const char* what) const;

  // It is its own iterator.
  Value operator*() const { return *this; }
  void operator++() { node_ += node_->span; }
  bool operator==(const Value&) const = default;

 private:
  Value(const Tape* tape, const Tape::Node* node) : tape_(tape), node_(node) {}

  [[nodiscard]] std::string_view letters(Tape::Text text) const {
    return {tape_->letters.data() + text.begin, text.size};
  }

  const Tape* tape_;
  const Tape::Node* node_;
};

struct Value::Items {
  [[nodiscard]] Value begin() const { return first; }
  [[nodiscard]] Value end() const { return after; }

  Value first;
  Value after;
};

}  // namespace halfstep::cli::report
