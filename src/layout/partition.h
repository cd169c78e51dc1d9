// Partitions parameters, in blocks, among the ranks that share their state.
#pragma once

#include <halfstep/placement.h>

#include <set>
#include <vector>

#include "core/portable.h"

namespace halfstep {

struct OwnedShard {
  int position;
  Range elements;
};

/// Each block goes to the least loaded position, so loads differ by at most a block. Each parameter
/// is spread on its own, so every bucket is too, and later parameters never move earlier ones.
class Partitioner {
 public:
  explicit Partitioner(int positions);

  /// One range for each position that gets any elements, in the elements' order.
  std::vector<OwnedShard> assign(i64 elements);
  /// Assigns all elements to one position, whose load grows by `weight`.
  std::vector<OwnedShard> assign_whole(i64 elements, i64 weight);

 private:
  /// Adds `elements` to the least loaded position, and returns that position.
  int load(i64 elements);

  std::set<std::pair<i64, int>> loads_;
};

}  // namespace halfstep
