// The header of a safetensors file: eight bytes that give its length, then JSON.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "checkpoint/elements.h"
#include "checkpoint/volume.h"

namespace halfstep::checkpoint {

/// The limit of the safetensors package.
inline constexpr u64 kMostHeaderBytes = 100'000'000;
inline constexpr std::size_t kMostDims = 64;
inline constexpr i64 kMostElements = i64{1} << 48;

struct Array {
  ElementType type;
  std::vector<i64> shape;
  u64 offset = 0;  ///< Counted from the header's end.

  [[nodiscard]] i64 elements() const { return TensorView{.shape = shape}.elements(); }
  [[nodiscard]] u64 bytes() const { return elements() * type.size(); }
};

struct Header {
  std::map<std::string, Array> arrays;
  std::map<std::string, std::string> metadata;

  /// Lays the arrays back to back, each aligned, and returns the bytes that they take.
  u64 lay_out();
  /// The bytes before the arrays, padded to a page. Throws ArgumentError past the limit.
  [[nodiscard]] std::string print() const;
};

/// Reads the bytes before the arrays.
std::string read_header(const Volume& volume, const std::string& name, u64 file_bytes);
/// Refuses arrays that do not fill the rest of a file of `file_bytes`, each byte once.
Header parse_header(std::string_view bytes, u64 file_bytes, const std::string& file);

/// Whether no size is negative, and the sizes other than 0 multiply to at most kMostElements.
bool is_within_limits(const std::vector<i64>& shape);

}  // namespace halfstep::checkpoint
