#include "zero/buckets.h"

#include <algorithm>
#include <map>
#include <utility>

namespace halfstep::zero {

std::vector<Bucket> cut_into_buckets(const ShardPlan& shard_plan, Indices order,
                                     const std::function<DType(std::size_t)>& dtype_of,
                                     const std::function<i64(const ShardGroup&)>& alone_bytes) {
  struct Filling {
    Bucket bucket;
    i64 bytes = 0;
    std::size_t end = 0;
  };
  std::map<std::pair<int, DType>, Filling> open;
  std::map<std::size_t, Bucket> closed;
  for (std::size_t place = 0; place < order.size(); ++place) {
    const Member& member = shard_plan.members[order[place]];
    if (member.shard_group < 0) continue;
    const DType dtype = dtype_of(order[place]);
    const i64 bytes = member.elements * static_cast<i64>(size_of(dtype));
    if (bytes >= alone_bytes(shard_plan.shard_groups[member.shard_group])) {
      closed[place] = {member.shard_group, dtype, {order[place]}};
      continue;
    }
    Filling& filling = open[{member.shard_group, dtype}];
    if (filling.bytes + bytes > shard_plan.bucket_bytes) {
      Filling full = std::exchange(filling, {});
      closed[full.end] = std::move(full.bucket);
    }
    filling.bucket.shard_group = member.shard_group;
    filling.bucket.dtype = dtype;
    filling.bucket.parameters.push_back(order[place]);
    filling.bytes += bytes;
    filling.end = place;
  }
  for (auto& [key, filling] : open) closed[filling.end] = std::move(filling.bucket);

  std::vector<Bucket> buckets;
  buckets.reserve(closed.size());
  for (auto& [end, bucket] : closed) buckets.push_back(std::move(bucket));
  return buckets;
}

std::vector<Message> cut_into_messages(const ShardPlan& shard_plan, const Bucket& bucket,
                                       i64 most_bytes) {
  constexpr i64 kLeastBlocks = 16;  // From here on, one more block hardly enlarges a buffer.
  const int positions = shard_plan.shard_groups[bucket.shard_group].set_size;
  std::vector<i64> totals(positions);
  i64 elements = 0;
  for (const std::size_t parameter : bucket.parameters) {
    elements += shard_plan.members[parameter].elements;
    for (const OwnedShard& share : shard_plan.members[parameter].shares) {
      totals[share.position] += share.elements.size();
    }
  }
  if (elements == 0) return {};
  // Every position gets a slot as large as the fullest, which matters where tensors stay whole.
  const i64 room = larger(elements, std::ranges::max(totals) * positions / 2);
  const i64 count = divide_up(room * static_cast<i64>(size_of(bucket.dtype)), most_bytes);
  i64 stride = aligned_slot(divide_up(std::ranges::max(totals), count));
  // Cuts at the norm's blocks let a shard be measured as it is summed. Rounding up adds no message.
  if (count > 1 && stride >= kLeastBlocks * math::kBlock) {
    stride = divide_up(stride, math::kBlock) * math::kBlock;
  } else if (count > 1 && stride > math::kBlock) {
    stride -= stride % math::kBlock;
  }

  std::vector<Message> messages(divide_up(std::ranges::max(totals), stride),
                                {{}, std::vector<i64>(positions), stride});
  std::vector<i64> filled(positions);
  for (const std::size_t parameter : bucket.parameters) {
    for (const auto& [position, range] : shard_plan.members[parameter].shares) {
      for (i64 first = range.begin; first < range.end;) {
        Message& message = messages[filled[position] / stride];
        i64& place = message.counts[position];
        const i64 length = std::min(range.end - first, stride - place);
        message.segments.push_back({parameter, position, first, length, place});
        place += length;
        filled[position] += length;
        first += length;
      }
    }
  }
  return messages;
}

}  // namespace halfstep::zero
