// Which part of the unsplit model a local tensor is. Ranks that hold equal parts under one name
// are replicas, and one of them counts the part in the norm. Together the parts must cover the
// whole exactly once.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace halfstep {

struct Range {
  std::int64_t begin = 0;
  std::int64_t end = 0;

  [[nodiscard]] std::int64_t size() const { return end - begin; }
  auto operator<=>(const Range&) const = default;
};

/// The default is the whole of a tensor with the local name and shape.
struct Placement {
  std::string name{};
  /// {-1} with `flat` stands for a shape that only the other ranks' parts tell.
  std::optional<std::vector<std::int64_t>> global_shape{};
  /// For each global dimension, the indices held, in rising order. A strided split has several
  /// ranges. Empty means all. The local tensor, read row-major, is their product, read row-major.
  std::vector<std::vector<Range>> indices{};
  /// The local tensor is only this range of that product.
  std::optional<Range> flat{};
  /// Tensors of one name with different instances are different tensors, as experts are.
  std::int64_t instance = 0;
  /// The instance is a guess, and the gradient is never averaged. The first step refuses if two
  /// ranks' guessed tensors turn out to be copies.
  bool instance_guessed = false;
  /// Another rank counts this tensor, perhaps under another name.
  bool duplicate = false;

  bool operator==(const Placement&) const = default;
};

}  // namespace halfstep
