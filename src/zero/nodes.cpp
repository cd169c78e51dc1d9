#include "zero/nodes.h"

#include <map>
#include <numeric>

#include "zero/buckets.h"

namespace halfstep::zero {

Nodes::Nodes(std::span<const u64> names) {
  std::map<u64, int> numbers;
  for (int position = 0; position < std::ssize(names); ++position) {
    const auto [known, is_new] = numbers.try_emplace(names[position], count());
    std::vector<int>& neighbours = is_new ? positions_.emplace_back() : positions_[known->second];
    places_.push_back({known->second, static_cast<int>(neighbours.size())});
    neighbours.push_back(position);
  }
  int ranks = 0;
  for (const std::vector<int>& neighbours : positions_) {
    ranks_before_.push_back(ranks);
    ranks += static_cast<int>(neighbours.size());
  }
}

int Nodes::relay(int node, int owner) const {
  if (of(owner) == node) return owner;
  const auto size = static_cast<int>(on(node).size());
  const int among_remote =
      ranks_before_[of(owner)] + local_rank(owner) - (of(owner) > node ? size : 0);
  return on(node)[among_remote % size];
}

bool Nodes::relays_pay() const { return count() > 1 && std::ssize(places_) / count() >= 2; }

RelayBlocks::RelayBlocks(const Nodes& nodes, int node, std::span<const i64> counts)
    : block_starts(nodes.on(node).size() + 1) {
  const auto block_of = [&](int owner) { return nodes.local_rank(nodes.relay(node, owner)); };
  for (int owner = 0; owner < std::ssize(counts); ++owner) {
    i64& filled = block_starts[block_of(owner) + 1];
    slot_starts.push_back(filled);
    filled += aligned_slot(counts[owner]);
  }
  std::partial_sum(block_starts.begin(), block_starts.end(), block_starts.begin());
  for (int owner = 0; owner < std::ssize(counts); ++owner) {
    slot_starts[owner] += block_starts[block_of(owner)];
  }
}

}  // namespace halfstep::zero
