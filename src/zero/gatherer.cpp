#include "zero/gatherer.h"

#include <algorithm>
#include <utility>

#include "core/cursor.h"

namespace halfstep::zero {
namespace {

// Below this size, packing a weight costs less than sending it in its own message.
constexpr i64 kInPlaceBytes = i64{256} << 10;
// The most buffered messages in flight at once, where buffers are reused.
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

Gatherer::Gatherer(const ShardPlan& shard_plan, Device device, SideStream& side)
    : shard_plan_(shard_plan),
      device_(device),
      side_(side),
      ops_(side.ops()),
      only_queues_(device.type != DeviceType::cpu),
      reuses_buffers_(!shard_plan.options.overlap_gather),
      whole_after_(shard_plan.members.size()) {
  for (const ShardGroup& shard_group : shard_plan.shard_groups) {
    only_queues_ = only_queues_ && shard_group.ranks->reaches(device);
    reuses_buffers_ = reuses_buffers_ || shard_group.nodes;
  }
  reuses_buffers_ = reuses_buffers_ || only_queues_;
}

void Gatherer::abandon() {
  deliveries_.clear();
  restart();
  side_.make_caller_wait(finished_[0]);
}

void Gatherer::restart() {
  finished_.assign(1, side_.mark());
  std::ranges::fill(whole_after_, 0);
}

void Gatherer::start(Entries entries, Indices parameters, const BeforeSending& before_sending,
                     int threads) {
  while (!deliveries_.empty()) finish_oldest();
  // The update writes the weights, and reads the means that the next backward pass overwrites.
  side_.follow_caller();
  restart();
  try {
    send_all(entries, parameters, before_sending, threads);
    start_second_hop();
  } catch (...) {
    abandon();
    throw;
  }
  while (only_queues_ && !deliveries_.empty()) finish_oldest();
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
  // The transport's all-gather needs slots of one size, and a relay needs its slots adjacent.
  const auto packs_all = [&](const ShardGroup& group) {
    return options.reduce_scatter || group.nodes;
  };
  const i64 bucket_bytes = shard_plan_.bucket_bytes;
  const auto alone_bytes = [&](const ShardGroup& group) {
    return packs_all(group) ? bucket_bytes : std::min(bucket_bytes, kInPlaceBytes);
  };
  auto buckets = cut_into_buckets(shard_plan_, order, dtype_of, alone_bytes);
  // Forward needs a bucket as soon as it needs its first weight.
  std::vector<std::size_t> places(entries.size());
  for (std::size_t place = 0; place < order.size(); ++place) places[order[place]] = place;
  std::ranges::sort(buckets, {}, [&](const Bucket& b) { return places[b.parameters[0]]; });

  buffers_taken_ = 0;
  for (const Bucket& bucket : buckets) {
    if (before_sending) before_sending(bucket.parameters);
    const std::size_t first = bucket.parameters[0];
    const ShardGroup& group = shard_plan_.shard_groups[bucket.shard_group];
    if (!packs_all(group) &&
        static_cast<i64>(entries[first].weight.bytes()) >= alone_bytes(group)) {
      send_in_place(group, entries[first], shard_plan_.members[first], threads);
    } else {
      for (const Message& message : cut_into_messages(shard_plan_, bucket, bucket_bytes)) {
        if (group.nodes) {
          send_to_relays(bucket, message, entries, threads);
        } else {
          send_packed(bucket, message, entries, threads);
        }
      }
    }
    for (const std::size_t parameter : bucket.parameters) {
      whole_after_[parameter] = finished_.size() - 1 + deliveries_.size();
    }
    // A transport that moves data only when polled must do so between the updates.
    if (before_sending && !deliveries_.empty()) deliveries_.back().collective->poll();
  }
}

Gatherer::Delivery& Gatherer::next_delivery(bool takes_memory) {
  // Ranks with several shard groups may differ in their next message, so it takes no second hop.
  if (!shard_plan_.shard_groups[0].only) start_second_hop();
  while (takes_memory && reuses_buffers_ &&
         std::ranges::count(deliveries_, true, &Delivery::takes_memory) >= kWindow) {
    finish_oldest();
  }
  deliveries_.emplace_back().takes_memory = takes_memory;
  return deliveries_.back();
}

std::shared_ptr<void> Gatherer::next_buffer(std::size_t bytes) {
  const std::size_t taken = buffers_taken_++;
  const std::size_t index = reuses_buffers_ ? taken % kWindow : taken;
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
  exchange_shards(*start_collective(delivery, *shard_group.ranks), shard_group, member, whole,
                  weight.dtype);
}

Gatherer::Delivery& Gatherer::pack(const Bucket& bucket, const Message& message, Entries entries,
                                   std::size_t bytes, const std::function<i64(int)>& start_of,
                                   int threads) {
  const ShardGroup& shard_group = shard_plan_.shard_groups[bucket.shard_group];
  Delivery& delivery = next_delivery(true);
  delivery.packed = next_buffer(bytes);

  ChunkList& arrivals = delivery.arrivals;
  arrivals.threads = threads;
  std::vector<TensorChunk> own;
  Operand weight;
  std::size_t last = entries.size();
  for (const auto& [parameter, position, first, count, place] : message.segments) {
    const Entry& entry = entries[parameter];
    if (std::exchange(last, parameter) != parameter) {
      weight = operand_of(entry.weight, entry.order, entry.name, arrivals.layouts);
    }
    add_chunks(position == shard_group.position() ? own : arrivals.chunks,
               {weight, first, count, start_of(position) + place});
  }
  ops_.pack({std::move(own), arrivals.layouts, threads}, delivery.packed.get(), nullptr);
  return delivery;
}

void Gatherer::send_to_relays(const Bucket& bucket, const Message& message, Entries entries,
                              int threads) {
  NodeGather route(shard_plan_.shard_groups[bucket.shard_group], bucket.dtype, message);
  const auto start_of = [&](int position) { return route.start_of(position); };
  Delivery& delivery = pack(bucket, message, entries, route.bytes(), start_of, threads);
  Transfers transfers(route.ranks());
  route.add_first_hop(transfers, delivery.packed.get());
  Delivery* earlier = deliveries_.size() > 1 ? &deliveries_[deliveries_.size() - 2] : nullptr;
  if (earlier != nullptr && earlier->first_hop) {
    end_first_hop(*earlier, transfers);
    earlier->collective = start_collective(delivery, route.ranks(), earlier->packed);
  } else {
    start_collective(delivery, route.ranks());
  }
  delivery.collective->exchange(std::move(transfers));
  delivery.first_hop.emplace(std::move(route));
}

const std::shared_ptr<AsyncCollective>& Gatherer::start_collective(
    Delivery& delivery, Communicator& ranks, const std::shared_ptr<void>& more) {
  auto memory = more ? both(delivery.packed, more) : delivery.packed;
  delivery.collective = std::make_shared<AsyncCollective>(ranks, device_, ops_, std::move(memory));
  return delivery.collective;
}

void Gatherer::end_first_hop(Delivery& delivery, Transfers& second_hop) {
  delivery.collective->finish();
  delivery.first_hop.value().add_second_hop(second_hop, delivery.packed.get());
  delivery.first_hop.reset();
}

void Gatherer::start_second_hop() {
  if (deliveries_.empty()) return;
  Delivery& delivery = deliveries_.back();
  if (!delivery.first_hop) return;
  Communicator& ranks = delivery.first_hop->ranks();
  Transfers transfers(ranks);
  end_first_hop(delivery, transfers);
  start_collective(delivery, ranks)->exchange(std::move(transfers));
}

void Gatherer::send_packed(const Bucket& bucket, const Message& message, Entries entries,
                           int threads) {
  const ShardGroup& shard_group = shard_plan_.shard_groups[bucket.shard_group];
  const std::size_t size = size_of(bucket.dtype);
  const std::size_t slot_bytes = message.stride * size;
  const auto start_of = [&](int position) { return position * message.stride; };
  Delivery& delivery =
      pack(bucket, message, entries, slot_bytes * shard_group.set_size, start_of, threads);
  void* slots = delivery.packed.get();
  start_collective(delivery, *shard_group.ranks);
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
  try {
    delivery.collective->finish();
    ops_.unpack(delivery.arrivals, delivery.packed.get());
    finished_.push_back(side_.mark());
  } catch (...) {
    abandon();
    throw;
  }
}

void Gatherer::wait(std::optional<std::size_t> parameter) {
  const std::size_t needed =
      parameter ? whole_after_.at(*parameter) : finished_.size() - 1 + deliveries_.size();
  while (finished_.size() <= needed) finish_oldest();
  side_.make_caller_wait(finished_[needed]);
}

std::size_t Gatherer::buffer_bytes() const {
  std::size_t bytes = 0;
  for (const Buffer& buffer : buffers_) bytes += buffer.bytes();
  return bytes;
}

}  // namespace halfstep::zero
