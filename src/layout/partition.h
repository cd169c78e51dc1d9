// Deals parameters' blocks to the ranks that share their state.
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

/// Each block goes to the position that has least, so any two differ by at most a block. Each
/// parameter is spread by itself: so is then any bucket, and later ones never move earlier ones.
class Partitioner {
 public:
  explicit Partitioner(int positions);

  /// One range for each position that gets any elements, in the elements' order.
  std::vector<OwnedShard> assign(i64 elements);
  /// All to one position.
  std::vector<OwnedShard> assign_whole(i64 elements);

 private:
  /// To the position that has least, which it returns.
  int load(i64 elements);

  std::set<std::pair<i64, int>> loads_;
};

}  // namespace halfstep
