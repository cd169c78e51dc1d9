#include "zero/node_gather.h"

#include "core/cursor.h"

namespace halfstep::zero {

NodeGather::NodeGather(const ShardGroup& shard_group, DType dtype, const Message& message)
    : shard_group_(shard_group),
      nodes_(shard_group.nodes.value()),
      node_(nodes_.of(shard_group.position())),
      element_bytes_(size_of(dtype)),
      counts_(message.counts),
      blocks_(nodes_, node_, counts_) {}

void NodeGather::add_first_hop(Transfers& transfers, void* slots) const {
  const auto slot = [&](int owner) {
    return Bytes{at_offset<char>(slots, start_of(owner) * element_bytes_),
                 counts_[owner] * element_bytes_};
  };
  const int own = shard_group_.position();
  for (int other = 0; other < shard_group_.set_size; ++other) {
    const int node = nodes_.of(other);
    if (node == node_) continue;
    if (nodes_.relay(node, own) == other) transfers.to[shard_group_.peer(other)] = slot(own);
    if (nodes_.relay(node_, other) == own) transfers.from[shard_group_.peer(other)] = slot(other);
  }
}

void NodeGather::add_second_hop(Transfers& transfers, void* slots) const {
  const auto block = [&](int relay) {
    const int local = nodes_.local_rank(relay);
    return Bytes{at_offset<char>(slots, blocks_.block_starts[local] * element_bytes_),
                 blocks_.block_size(local) * element_bytes_};
  };
  const int own = shard_group_.position();
  for (const int neighbour : nodes_.on(node_)) {
    if (neighbour == own) continue;
    transfers.to[shard_group_.peer(neighbour)] = block(own);
    transfers.from[shard_group_.peer(neighbour)] = block(neighbour);
  }
}

}  // namespace halfstep::zero
