// Groups parameters into buckets, and cuts a bucket into messages of bounded size.
#pragma once

#include <functional>

#include "zero/shard_plan.h"

namespace halfstep::zero {

/// Parameters of one shard group that travel together, in one dtype.
struct Bucket {
  int shard_group = 0;
  DType dtype = DType::float32;
  std::vector<std::size_t> parameters;
};

/// Buckets sorted by where in `order` each ends. A parameter goes alone if it has its shard
/// group's `alone_bytes` or more.
std::vector<Bucket> cut_into_buckets(const ShardPlan& shard_plan, Indices order,
                                     const std::function<DType(std::size_t)>& dtype_of,
                                     const std::function<i64(const ShardGroup&)>& alone_bytes);

/// Adjacent elements of a parameter, and their place in the slot of the position that owns them.
struct BucketSegment {
  std::size_t parameter;
  int position;
  i64 first;
  i64 count;
  i64 place;
};

/// The room for a slot of `count` elements, such that the next one starts on a cache line.
inline i64 aligned_slot(i64 count) {
  constexpr i64 kAlignment = 64;
  return divide_up(count, kAlignment) * kAlignment;
}

/// One slot for each position of a set. The slots lie `stride` elements apart.
struct Message {
  std::vector<BucketSegment> segments;
  std::vector<i64> counts;
  i64 stride = 0;
};

/// Every message serves all positions about equally, also when the bucket is one large tensor.
/// Its slots together take about `most_bytes` at most.
std::vector<Message> cut_into_messages(const ShardPlan& shard_plan, const Bucket& bucket,
                                       i64 most_bytes);

}  // namespace halfstep::zero
