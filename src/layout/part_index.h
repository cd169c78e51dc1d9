// Finds, among many parts of one tensor, those that may overlap another.
#pragma once

#include "layout/part.h"

namespace halfstep {

/// A tree of bounding boxes.
class PartIndex {
 public:
  /// Takes each part's `bounds_of`.
  explicit PartIndex(std::vector<Ranges> bounds);

  /// The parts whose bounds meet these, in rising order.
  [[nodiscard]] std::vector<std::size_t> near(const Ranges& bounds) const;

 private:
  /// The halves of node n's parts are the nodes 2n + 1 and 2n + 2.
  void build(std::size_t node, std::span<std::size_t> parts);
  void search(std::size_t node, std::span<const std::size_t> parts, const Ranges& bounds,
              std::vector<std::size_t>& found) const;

  std::vector<Ranges> bounds_;
  std::vector<std::size_t> order_;
  std::vector<Ranges> hulls_;
};

}  // namespace halfstep
