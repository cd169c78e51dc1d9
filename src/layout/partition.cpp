#include "layout/partition.h"

#include <map>

#include "math/norm.h"

namespace halfstep {

Partitioner::Partitioner(int positions) {
  for (int position = 0; position < positions; ++position) loads_.emplace(0, position);
}

int Partitioner::load(i64 elements) {
  auto least = loads_.extract(loads_.begin());
  const int position = least.value().second;
  least.value().first += elements;
  loads_.insert(std::move(least));
  return position;
}

std::vector<OwnedShard> Partitioner::assign_whole(i64 elements, i64 weight) {
  if (elements == 0) return {};
  return {{load(weight), {0, elements}}};
}

std::vector<OwnedShard> Partitioner::assign(i64 elements) {
  std::map<int, i64> counts;
  const auto give = [&](i64 count) {
    const int position = load(count);
    counts[position] += count;
    return position;
  };
  const i64 blocks = elements / math::kBlock;
  const i64 positions = larger<i64>(std::ssize(loads_), 1);
  // An equal share for every position leaves the differences between the loads unchanged.
  for (int position = 0; blocks >= positions && position < positions; ++position) {
    counts[position] = blocks / positions * math::kBlock;
  }
  for (i64 left = blocks % positions; left > 0; --left) give(math::kBlock);
  // Cuts lie at whole blocks, so the position with the partial block comes last.
  const int last = elements % math::kBlock > 0 ? give(elements % math::kBlock) : -1;

  std::vector<OwnedShard> shares;
  i64 begin = 0;
  for (const auto& [position, count] : counts) {
    if (position == last) continue;
    shares.push_back({position, {begin, begin + count}});
    begin += count;
  }
  if (last >= 0) shares.push_back({last, {begin, elements}});
  return shares;
}

}  // namespace halfstep
