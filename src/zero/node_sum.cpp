#include "zero/node_sum.h"

#include "core/cursor.h"

namespace halfstep::zero {
namespace {

Operand array_at(const void* data, DType dtype) {
  return {.data = const_cast<void*>(data), .dtype = dtype, .present = true};
}

}  // namespace

NodeSum::NodeSum(const ShardGroup& shard_group, DType dtype, const Message& message, Buffer& buffer,
                 DeviceOps& ops)
    : shard_group_(shard_group),
      nodes_(shard_group.nodes.value()),
      ops_(ops),
      dtype_(dtype),
      sum_dtype_(size_of(dtype) == 2 ? DType::float32 : DType::float64),
      position_(shard_group.position()),
      node_(nodes_.of(position_)),
      counts_(message.counts),
      blocks_(nodes_, node_, counts_),
      block_size_(blocks_.block_size(nodes_.local_rank(position_))),
      slot_size_(aligned_slot(counts_[position_])) {
  Cursor cursor;
  cursor.take(blocks_.size() * size_of(dtype_));
  gradients_at_ = cursor.take(nodes_.on(node_).size() * block_size_ * size_of(dtype_));
  sums_at_ = cursor.take(block_size_ * size_of(sum_dtype_));
  arrivals_at_ = cursor.take(nodes_.count() * slot_size_ * size_of(sum_dtype_));
  memory_ = buffer.at_least(cursor.end(), ops);
}

i64 NodeSum::place_in_block(int owner) const {
  return blocks_.slot_starts[owner] - blocks_.block_starts[nodes_.local_rank(position_)];
}

i64 NodeSum::start_of(int position) const {
  if (!relays(position)) return blocks_.slot_starts[position];
  // This rank's own block need not travel, so it is packed among the incoming ones.
  return static_cast<i64>(gradients_at_ / size_of(dtype_)) +
         nodes_.local_rank(position_) * block_size_ + place_in_block(position);
}

void* NodeSum::sum_for(int owner) const {
  if (owner == position_) return sum_from(node_);
  return at_offset<char>(memory_.get(), sums_at_ + place_in_block(owner) * size_of(sum_dtype_));
}

void* NodeSum::sum_from(int node) const {
  return at_offset<char>(memory_.get(), arrivals_at_ + node * slot_size_ * size_of(sum_dtype_));
}

void NodeSum::add_first_hop(Transfers& transfers) const {
  const std::size_t size = size_of(dtype_);
  for (const int neighbour : nodes_.on(node_)) {
    if (neighbour == position_) continue;
    const int local = nodes_.local_rank(neighbour);
    transfers.to[shard_group_.peer(neighbour)] = {
        at_offset<char>(memory_.get(), blocks_.block_starts[local] * size),
        blocks_.block_size(local) * size};
    transfers.from[shard_group_.peer(neighbour)] = {
        at_offset<char>(memory_.get(), gradients_at_ + local * block_size_ * size),
        block_size_ * size};
  }
}

void NodeSum::add_second_hop(Transfers& transfers, Buffer& scratch, int threads) const {
  Parts gradients{at_offset<char>(memory_.get(), gradients_at_), dtype_,
                  static_cast<int>(nodes_.on(node_).size()), block_size_, 1};
  if (dtype_ == DType::float32) {  // `wide_mean` would round their sum to float32.
    const i64 count = gradients.count * block_size_;
    void* wide = scratch.at_least(count * size_of(sum_dtype_), ops_).get();
    convert(array_at(wide, sum_dtype_), array_at(gradients.data, dtype_), count, threads);
    gradients.data = wide;
    gradients.dtype = sum_dtype_;
  }
  const std::size_t size = size_of(sum_dtype_);
  ChunkList sums{.threads = threads};
  for (int other = 0; other < shard_group_.set_size; ++other) {
    if (relays(other)) {
      add_chunks(sums.chunks,
                 {array_at(sum_for(other), sum_dtype_), 0, counts_[other], place_in_block(other)});
    }
    const int node = nodes_.of(other);
    if (node == node_) continue;
    if (relays(other))
      transfers.to[shard_group_.peer(other)] = {sum_for(other), counts_[other] * size};
    if (nodes_.relay(node, position_) == other) {
      transfers.from[shard_group_.peer(other)] = {sum_from(node), counts_[position_] * size};
    }
  }
  ops_.wide_mean(gradients, sums);
}

Parts NodeSum::parts(Buffer& scratch, int threads) const {
  const Parts sums{sum_from(0), sum_dtype_, nodes_.count(), slot_size_, shard_group_.set_size};
  if (dtype_ != DType::float32) return sums;
  // The mean of float32 gradients is kept in float32, so it is taken here and rounded once.
  const std::size_t wide_bytes = slot_size_ * size_of(sum_dtype_);
  void* wide = scratch.at_least(wide_bytes + slot_size_ * size_of(dtype_), ops_).get();
  void* rounded = at_offset<char>(wide, wide_bytes);
  ChunkList mean{.threads = threads};
  add_chunks(mean.chunks, {array_at(wide, sum_dtype_), 0, counts_[position_], 0});
  ops_.wide_mean(sums, mean);
  convert(array_at(rounded, dtype_), array_at(wide, sum_dtype_), counts_[position_], threads);
  return {rounded, dtype_, 1, slot_size_, 1};
}

void NodeSum::convert(const Operand& to, const Operand& from, i64 count, int threads) const {
  ChunkList list{.threads = threads};
  add_copy(list, {to, 0}, {from, 0}, count);
  ops_.copy(list, math::Copy::scaled, 1);
}

}  // namespace halfstep::zero
