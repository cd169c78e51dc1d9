// The geometry of placements.
#pragma once

#include <halfstep/placement.h>
#include <halfstep/tensor.h>

#include <functional>
#include <span>

#include "core/portable.h"

namespace halfstep {

using Ranges = std::vector<Range>;

/// A placement's elements in one normal form, so that equal parts compare equal.
struct Part {
  std::vector<i64> shape;
  std::vector<Ranges> indices;  ///< The index ranges of every dimension.
  std::optional<Range> flat;

  [[nodiscard]] bool shape_known() const { return shape.empty() || shape[0] >= 0; }
  [[nodiscard]] i64 elements() const;
  bool operator==(const Part&) const = default;
};

/// Throws ArgumentError if the placement is malformed, or does not fit the local tensor.
Part part_of(const Placement& placement, const TensorView& local);
/// Like the overload above, for a placement that gives its global shape.
Part part_of(const Placement& placement);
Part whole_part(const std::vector<i64>& shape);
/// The sub-part made of this flat range of the part's own elements.
Part flat_range_of(Part part, Range elements);
/// The boxes that make up a range of a tensor whose dimensions are read in `order`, fastest first.
std::vector<Ranges> boxes_of(const std::vector<i64>& shape, const std::vector<std::size_t>& order,
                             Range elements);
/// The part of the unsplit tensor that a box of the local tensor covers. Empty unless the tensor
/// has the part's shape, apart from dimensions of size 1.
std::optional<Part> box_of(Part part, const std::vector<i64>& local_shape, const Ranges& box);
/// `part`'s flat range over `known`'s shape and indices, which only another rank knew.
Part with_product_of(const Part& part, const Part& known);

/// A part's share of one slice of its tensor, which is one index of each leading dimension.
struct Slice {
  i64 index;    ///< Among the tensor's slices, row-major.
  Part part;    ///< Of the other dimensions.
  Range local;  ///< Where its elements are among the part's.
};
std::vector<Slice> slices_of(const Part& part, std::size_t leading_dims);

std::string encode(const Part& part);
Part decode_part(std::string_view bytes);

/// Calls `visit(local, global, count)` for each run of elements that are adjacent in the row-major
/// order of both the local and the unsplit tensor.
void for_each_run(const Part& part, const std::function<void(i64, i64, i64)>& visit);
/// Visits only the runs that reach into `span` of the unsplit tensor.
void for_each_run(const Part& part, Range span, const std::function<void(i64, i64, i64)>& visit);
/// A lower bound on the length of every run but the first and the last.
i64 shortest_run(const Part& part);

/// The range of each dimension that a part with elements reaches, and last that of its elements'
/// row-major indices.
Ranges bounds_of(const Part& part);

/// An element that the parts, all of one shape, do not cover exactly once.
struct Miscovered {
  std::vector<i64> index;
  std::vector<std::size_t> parts;  ///< The parts that hold the element: none, or several.
};
std::optional<Miscovered> find_miscovered(const std::vector<i64>& shape,
                                          std::span<const Part> parts);

}  // namespace halfstep
