// One message of weights on its two hops: from each owner to its relay on every other node, and
// from the relays to the rest of their nodes. See nodes.h for the routes.
#pragma once

#include <vector>

#include "zero/async_collective.h"
#include "zero/buckets.h"

namespace halfstep::zero {

/// Pack this rank's slot, and then call `add_first_hop`, and `add_second_hop` once that has
/// finished.
class NodeGather {
 public:
  /// The shard group must have `nodes`.
  NodeGather(const ShardGroup& shard_group, DType dtype, const Message& message);

  [[nodiscard]] Communicator& ranks() const { return *shard_group_.ranks; }
  /// The size of all slots.
  [[nodiscard]] std::size_t bytes() const { return blocks_.size() * element_bytes_; }
  /// The element at which a position's slot starts.
  [[nodiscard]] i64 start_of(int position) const { return blocks_.slot_starts[position]; }

  void add_first_hop(Transfers& transfers, void* slots) const;
  void add_second_hop(Transfers& transfers, void* slots) const;

 private:
  const ShardGroup& shard_group_;
  const Nodes& nodes_;
  int node_;
  std::size_t element_bytes_;
  std::vector<i64> counts_;
  RelayBlocks blocks_;
};

}  // namespace halfstep::zero
