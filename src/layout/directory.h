// For the tensor names that one rank is in charge of, which rank holds which part.
#pragma once

#include <halfstep/placement.h>

#include <string>
#include <vector>

#include "comm/wire.h"
#include "layout/part.h"

namespace halfstep {

/// One rank's tensor. Holders are numbered in the order in which they arrived: by rank.
struct Holder {
  int rank = 0;
  bool owner = false;
  bool duplicate = false;
};

/// The holders of one part of one instance.
using Replicas = std::vector<std::size_t>;

struct Listing {
  std::string name;
  std::vector<std::size_t> holders;
  std::vector<Replicas> parts;  ///< Only the parts that have elements.
};

struct Directory {
  std::vector<Holder> holders;
  std::vector<Listing> listings;
  std::vector<std::size_t> holders_by_rank;  ///< The number of holders on each rank.
};

/// The first part with a known shape, or else a flat whole that ends with the last flat range.
Part known_part(const std::vector<Part>& parts);
/// Throws ArgumentError unless the parts, each of one of `ranks`, hold every element once.
void check_cover(const std::string& name, const std::vector<i64>& shape,
                 const std::vector<Part>& parts, const std::vector<int>& ranks);

/// `traits` is text that must be the same for all holders of a tensor.
void write_entry(Writer& writer, const Placement& placement, const Part& part,
                 std::string_view traits);

/// Builds a directory from the ranks' entries. Throws ArgumentError on a conflict, gap or overlap.
Directory read_directory(const std::vector<std::string>& messages);

/// Ends a message about tensors that may merely share a name.
inline constexpr const char* kHowToName =
    " If they are different tensors, such as the layers of two pipeline stages, give each a name "
    "of its own: halfstep.place(p, name=...), or Placement::name in C++.";

}  // namespace halfstep
