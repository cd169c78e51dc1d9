// Which ranks of a set share a node, and the routes on which a shard crosses once to each node.
//
// Each node has one relay for each owner: the owner itself on its own node, and otherwise one of
// the node's ranks, taken in turn. A node's gradients for a shard are summed at its relay and go
// on to the owner. Weights take the same way back. On nodes of one size, an owner's relays have
// its local rank, which is the traffic that rail-optimised networks carry best.
//
// One hop stays within the node and the other leaves it, so a single exchange can carry one
// message's second hop and the next one's first, and keep both kinds of link busy.
#pragma once

#include <span>
#include <vector>

#include "core/portable.h"

namespace halfstep::zero {

/// Ranks are given as positions in their set, and nodes are numbered by their first position.
class Nodes {
 public:
  /// `names` has a hash of each position's node name.
  explicit Nodes(std::span<const u64> names);

  [[nodiscard]] int count() const { return static_cast<int>(positions_.size()); }
  [[nodiscard]] int of(int position) const { return places_[position].node; }
  [[nodiscard]] int local_rank(int position) const { return places_[position].local_rank; }
  /// The positions on a node, by local rank.
  [[nodiscard]] std::span<const int> on(int node) const { return positions_[node]; }
  [[nodiscard]] int relay(int node, int owner) const;
  /// Whether there are several nodes, with at least two ranks each on average.
  [[nodiscard]] bool relays_pay() const;

 private:
  struct Place {
    int node;
    int local_rank;
  };

  std::vector<Place> places_;
  std::vector<std::vector<int>> positions_;
  std::vector<int> ranks_before_;  // For each node, the ranks on the nodes before it.
};

/// A message's slots as one node lays them out: each relay's slots are adjacent, and form its
/// block, so that the node's ranks exchange one piece each. All numbers are in elements.
struct RelayBlocks {
  /// `counts` has the size of each position's slot.
  RelayBlocks(const Nodes& nodes, int node, std::span<const i64> counts);

  std::vector<i64> slot_starts;   ///< By position.
  std::vector<i64> block_starts;  ///< By local rank, and then the end of the last block.

  [[nodiscard]] i64 block_size(int local_rank) const {
    return block_starts[local_rank + 1] - block_starts[local_rank];
  }
  [[nodiscard]] i64 size() const { return block_starts.back(); }
};

}  // namespace halfstep::zero
