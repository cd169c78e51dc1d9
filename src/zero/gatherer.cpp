#include "zero/gatherer.h"

#include <algorithm>
#include <utility>

#include "core/cursor.h"

namespace halfstep::zero {
namespace {

// Below this size, packing a weight costs less than sending it in its own message.
constexpr i64 kInPlaceBytes = i64{256} << 10;
// The most buffered messages in flight at once, unless `overlap_gather` starts them all.
constexpr int kWindow = 3;

}  // namespace

void exchange_shards(AsyncCollective& collective, const ShardGroup& shard_group,
                     const Member& member, void* whole, DType dtype) {
  const auto bytes_of = [&](const Range& range) {
    return Bytes{at_offset<char>(whole, range.begin * size_of(dtype)),
                 range.size() * size_of(dtype)};
  };
  std::vector<Bytes> to(shard_group.ranks->size());
  std::vector<Bytes> from(to.size());
  for (int position = 0; position < shard_group.set_size; ++position) {
    if (position != shard_group.position()) to[shard_group.peer(position)] = bytes_of(member.own);
  }
  for (const auto& [position, range] : member.shares) {
    if (position != shard_group.position()) from[shard_group.peer(position)] = bytes_of(range);
  }
  collective.exchange(std::move(to), std::move(from));
}

void Gatherer::abandon() {
  finished_ += deliveries_.size();
  deliveries_.clear();
}

void Gatherer::start(Entries entries, Indices parameters, const BeforeSending& before_sending,
                     int threads) {
  try {
    send_all(entries, parameters, before_sending, threads);
  } catch (...) {
    abandon();
    throw;
  }
  if (!shard_plan_.options.overlap_gather) wait(std::nullopt);
}

void Gatherer::send_all(Entries entries, Indices parameters, const BeforeSending& before_sending,
                        int threads) {
  const Zero& options = shard_plan_.options;
  std::vector<bool> chosen(entries.size());
  for (const std::size_t parameter : parameters) {
    chosen[parameter] =
        shard_plan_.shard_groups[shard_plan_.members[parameter].shard_group].set_size > 1;
  }
  std::vector<std::size_t> order;
  std::ranges::copy_if(options.order, std::back_inserter(order),
                       [&](std::size_t i) { return chosen[i]; });
  const auto dtype_of = [&](std::size_t i) { return entries[i].weight.dtype; };
  // The transport's all-gather needs slots of one size.
  const i64 alone_bytes =
      options.reduce_scatter ? options.bucket_bytes : std::min(options.bucket_bytes, kInPlaceBytes);
  auto buckets = cut_into_buckets(shard_plan_, order, dtype_of, alone_bytes);
  // Forward needs a bucket as soon as it needs its first weight.
  std::vector<std::size_t> places(entries.size());
  for (std::size_t place = 0; place < order.size(); ++place) places[order[place]] = place;
  std::ranges::sort(buckets, {}, [&](const Bucket& b) { return places[b.parameters[0]]; });

  buffers_taken_ = 0;
  for (const Bucket& bucket : buckets) {
    if (before_sending) before_sending(bucket.parameters);
    const std::size_t first = bucket.parameters[0];
    if (!options.reduce_scatter && static_cast<i64>(entries[first].weight.bytes()) >= alone_bytes) {
      send_in_place(shard_plan_.shard_groups[bucket.shard_group], entries[first],
                    shard_plan_.members[first], threads);
    } else {
      for (const Message& message : cut_into_messages(shard_plan_, bucket, options.bucket_bytes)) {
        send_packed(bucket, message, entries, threads);
      }
    }
    for (const std::size_t parameter : bucket.parameters) {
      whole_after_[parameter] = finished_ + deliveries_.size();
    }
    // A transport that moves data only when polled must do so between the updates.
    if (before_sending && !deliveries_.empty()) deliveries_.back().collective->poll();
  }
}

Gatherer::Delivery& Gatherer::next_delivery(bool takes_memory) {
  while (takes_memory && !shard_plan_.options.overlap_gather &&
         std::ranges::count(deliveries_, true, &Delivery::takes_memory) >= kWindow) {
    finish_oldest();
  }
  deliveries_.emplace_back().takes_memory = takes_memory;
  return deliveries_.back();
}

std::shared_ptr<void> Gatherer::next_buffer(std::size_t bytes) {
  const std::size_t taken = buffers_taken_++;
  const std::size_t index = shard_plan_.options.overlap_gather ? taken : taken % kWindow;
  buffers_.resize(std::max(buffers_.size(), index + 1));
  return buffers_[index].at_least(bytes, ops_);
}

void Gatherer::send_in_place(const ShardGroup& shard_group, const Entry& entry,
                             const Member& member, int threads) {
  std::vector<StridedLayout> layouts;
  const Operand weight = operand_of(entry.weight, entry.order, entry.name, layouts);
  Delivery& delivery =
      next_delivery(!layouts.empty() || !shard_group.ranks->reaches(entry.weight.device));
  ChunkList& arrivals = delivery.arrivals;
  arrivals.layouts = std::move(layouts);
  void* whole = weight.data;
  if (weight.strided != kContiguous) {
    delivery.packed = next_buffer(entry.weight.bytes());
    whole = delivery.packed.get();
    arrivals.threads = threads;
    ChunkList own = arrivals;
    for (const auto& [position, range] : member.shares) {
      add_chunks((position == shard_group.position() ? own : arrivals).chunks,
                 {weight, range.begin, range.size(), range.begin});
    }
    ops_.pack(own, whole, nullptr);
  }
  delivery.collective = std::make_unique<AsyncCollective>(*shard_group.ranks, entry.weight.device,
                                                          ops_, delivery.packed);
  exchange_shards(*delivery.collective, shard_group, member, whole, weight.dtype);
}

void Gatherer::send_packed(const Bucket& bucket, const Message& message, Entries entries,
                           int threads) {
  const ShardGroup& shard_group = shard_plan_.shard_groups[bucket.shard_group];
  const std::size_t size = size_of(bucket.dtype);
  const std::size_t slot_bytes = message.stride * size;
  Delivery& delivery = next_delivery(true);
  delivery.packed = next_buffer(slot_bytes * shard_group.set_size);

  ChunkList& arrivals = delivery.arrivals;
  arrivals.threads = threads;
  std::vector<TensorChunk> own;
  Operand weight;
  std::size_t last = entries.size();
  for (const auto& [parameter, position, first, count, place] : message.stretches) {
    const Entry& entry = entries[parameter];
    if (std::exchange(last, parameter) != parameter) {
      weight = operand_of(entry.weight, entry.order, entry.name, arrivals.layouts);
    }
    add_chunks(position == shard_group.position() ? own : arrivals.chunks,
               {weight, first, count, position * message.stride + place});
  }
  void* slots = delivery.packed.get();
  ops_.pack({std::move(own), arrivals.layouts, threads}, slots, nullptr);

  delivery.collective = std::make_unique<AsyncCollective>(
      *shard_group.ranks, entries[0].weight.device, ops_, delivery.packed);
  if (shard_plan_.options.reduce_scatter) return delivery.collective->all_gather(slots, slot_bytes);
  const auto slot = [&](int position) {
    return Bytes{at_offset<char>(slots, position * slot_bytes), message.counts[position] * size};
  };
  std::vector<Bytes> to(shard_group.ranks->size());
  std::vector<Bytes> from(to.size());
  for (int position = 0; position < shard_group.set_size; ++position) {
    if (position == shard_group.position()) continue;
    to[shard_group.peer(position)] = slot(shard_group.position());
    from[shard_group.peer(position)] = slot(position);
  }
  delivery.collective->exchange(std::move(to), std::move(from));
}

void Gatherer::finish_oldest() {
  const Delivery delivery = std::move(deliveries_.front());
  deliveries_.pop_front();
  ++finished_;
  try {
    delivery.collective->finish();
  } catch (...) {
    abandon();
    throw;
  }
  ops_.unpack(delivery.arrivals, delivery.packed.get());
}

void Gatherer::wait(std::optional<std::size_t> parameter) {
  const u64 needed = parameter ? whole_after_.at(*parameter) : finished_ + deliveries_.size();
  while (finished_ < needed) finish_oldest();
  ops_.join();  // The earlier wait may have been on another stream.
}

std::size_t Gatherer::buffer_bytes() const {
  std::size_t bytes = 0;
  for (const Buffer& buffer : buffers_) bytes += buffer.bytes();
  return bytes;
}

}  // namespace halfstep::zero
