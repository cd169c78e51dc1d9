// One message of gradients on its two hops: within the node to the relays, and from there, summed,
// to the owners. See nodes.h for the routes.
//
// A node's sums travel in the type that a direct exchange sums in: float32 for 16-bit gradients,
// and float64 for wider ones. So relays change the order of the additions, and no other rounding.
#pragma once

#include <memory>
#include <vector>

#include "zero/async_collective.h"
#include "zero/buckets.h"

namespace halfstep::zero {

/// Pack the gradients, and then call `add_first_hop`, `add_second_hop` and `parts`, each once the
/// exchange before it has finished. `scratch` is used only by operations that the call queues.
class NodeSum {
 public:
  /// The shard group must have `nodes`. The message takes its memory from `buffer`.
  NodeSum(const ShardGroup& shard_group, DType dtype, const Message& message, Buffer& buffer,
          DeviceOps& ops);

  [[nodiscard]] Communicator& ranks() const { return *shard_group_.ranks; }
  [[nodiscard]] const std::shared_ptr<void>& memory() const { return memory_; }
  /// The element of `memory` at which to pack a position's slot.
  [[nodiscard]] i64 start_of(int position) const;

  void add_first_hop(Transfers& transfers) const;
  /// Also sums the node's gradients.
  void add_second_hop(Transfers& transfers, Buffer& scratch, int threads) const;
  /// The parts whose mean is that of this rank's slot over all ranks.
  [[nodiscard]] Parts parts(Buffer& scratch, int threads) const;

 private:
  [[nodiscard]] bool relays(int owner) const { return nodes_.relay(node_, owner) == position_; }
  [[nodiscard]] i64 place_in_block(int owner) const;
  /// Where this rank writes its node's sum for an owner that it relays.
  [[nodiscard]] void* sum_for(int owner) const;
  /// Where a node's sum for this rank arrives.
  [[nodiscard]] void* sum_from(int node) const;
  void convert(const Operand& to, const Operand& from, i64 count, int threads) const;

  const ShardGroup& shard_group_;
  const Nodes& nodes_;
  DeviceOps& ops_;
  DType dtype_;
  DType sum_dtype_;
  int position_;
  int node_;
  std::vector<i64> counts_;
  RelayBlocks blocks_;
  i64 block_size_;  // The size of this rank's block.
  i64 slot_size_;   // The size of this rank's slot, with padding.

  // The memory has all slots, and at these offsets in bytes: this rank's block from each rank of
  // the node, the block's sums, and each node's sum of this rank's slot.
  std::size_t gradients_at_ = 0;
  std::size_t sums_at_ = 0;
  std::size_t arrivals_at_ = 0;
  std::shared_ptr<void> memory_;
};

}  // namespace halfstep::zero
