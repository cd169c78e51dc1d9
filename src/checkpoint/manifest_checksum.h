// The checksum that detects a damaged manifest.
#pragma once

#include "checkpoint/json.h"
#include "comm/wire.h"

namespace halfstep::checkpoint {

/// Serializes only the values, so that an editor may change the spacing, the keys' order and how
/// numbers are spelt. The nesting is bounded by the parser.
inline void add_values(const Json& value, std::string& out) {
  const auto add_text = [&out](const std::string& text) {
    out += cat("s", text.size(), ":", text);
  };
  if (value.is_number()) {
    out += "n" + to_hex(bit_cast<u64>(value.get<double>() + 0.0));
  } else if (value.is_string()) {
    add_text(value.get_ref<const std::string&>());
  } else if (value.is_array()) {
    out += '[';
    for (const Json& item : value) add_values(item, out);
    out += ']';
  } else if (value.is_object()) {
    out += '{';
    for (const auto& item : value.items()) {
      add_text(item.key());
      add_values(item.value(), out);
    }
    out += '}';
  } else {
    out += value.dump();
  }
}

inline u64 checksum_of(const Json& manifest) {
  std::string values;
  add_values(manifest, values);
  return hash_of(values);
}

}  // namespace halfstep::checkpoint
