#include "zero/node_gather.h"

#include <utility>

#include "core/cursor.h"

namespace halfstep::zero {

NodeGather::NodeGather(const ShardGroup& shard_group, DType dtype, const Message& message)
    : shard_group_(shard_group),
      nodes_(shard_group.nodes.value()),
      node_(nodes_.of(shard_group.position())),
      element_bytes_(size_of(dtype)),
      counts_(message.counts),
      blocks_(nodes_, node_, counts_) {}

void NodeGather::send_to_relays(AsyncCollective& collective, void* slots) const {
  const auto slot = [&](int owner) {
    return Bytes{at_offset<char>(slots, start_of(owner) * element_bytes_),
                 counts_[owner] * element_bytes_};
  };
  const int own = shard_group_.position();
  std::vector<Bytes> to(ranks().size());
  std::vector<Bytes> from(to.size());
  for (int other = 0; other < shard_group_.set_size; ++other) {
    const int node = nodes_.of(other);
    if (node == node_) continue;
    if (nodes_.relay(node, own) == other) to[shard_group_.peer(other)] = slot(own);
    if (nodes_.relay(node_, other) == own) from[shard_group_.peer(other)] = slot(other);
  }
  collective.exchange(std::move(to), std::move(from));
}

void NodeGather::spread(AsyncCollective& collective, void* slots) const {
  const auto block = [&](int relay) {
    const int local = nodes_.local_rank(relay);
    return Bytes{at_offset<char>(slots, blocks_.block_starts[local] * element_bytes_),
                 blocks_.block_size(local) * element_bytes_};
  };
  const int own = shard_group_.position();
  std::vector<Bytes> to(ranks().size());
  std::vector<Bytes> from(to.size());
  for (const int neighbour : nodes_.on(node_)) {
    if (neighbour == own) continue;
    to[shard_group_.peer(neighbour)] = block(own);
    from[shard_group_.peer(neighbour)] = block(neighbour);
  }
  collective.exchange(std::move(to), std::move(from));
}

}  // namespace halfstep::zero
