#include "zero/reducer.h"

#include <algorithm>
#include <utility>

#include "core/cursor.h"

namespace halfstep::zero {
namespace {

// While one message is summed and one is packed, one travels.
constexpr std::size_t kMostInFlight = 3;
// Below this size, packing a gradient costs less than sending it in its own message.
constexpr i64 kLeastBorrowedBytes = i64{256} << 10;
// With tags, a second hop starts when the first has arrived: at another point on each rank.
constexpr int kSecondHopTag = 1;

}  // namespace

Reducer::Reducer(const ShardPlan& shard_plan, Device device, SideStream& side, double norm_type)
    : shard_plan_(shard_plan),
      device_(device),
      side_(side),
      ops_(side.ops()),
      norm_kind_(math::kind_of_norm(norm_type)),
      measures_(shard_plan),
      means_(shard_plan.members.size()),
      faults_(std::static_pointer_cast<math::Faults>(
          ops_.allocate(means_.size() * sizeof(math::Faults)))) {
  reset(1);
}

void Reducer::make_room(Indices parameters) {
  Cursor cursor;
  std::vector<std::pair<std::size_t, std::size_t>> offsets;
  for (const std::size_t parameter : parameters) {
    const Member& member = shard_plan_.members[parameter];
    if (member.shard_group < 0 || means_[parameter].memory) continue;
    const std::size_t bytes = member.own.size() * size_of(real_dtype(member.gradient_dtype));
    offsets.emplace_back(parameter, cursor.take(bytes));
  }
  if (offsets.empty()) return;
  const bool on_host = shard_plan_.means_on_host;
  const MappedMemory mapped = on_host ? ops_.allocate_mapped(cursor.end()) : MappedMemory{};
  const auto slab = on_host ? mapped.host : ops_.allocate(cursor.end());
  mean_bytes_ += cursor.end();
  for (const auto& [parameter, offset] : offsets) {
    means_[parameter].memory = {slab, at_offset<char>(slab.get(), offset)};
    means_[parameter].on_device = at_offset<char>(on_host ? mapped.on_device : slab.get(), offset);
  }
}

void Reducer::release_unless_filled() {
  if (!stagings_.empty() || !rescales_.empty() || std::ranges::any_of(means_, &Mean::filled))
    return;
  for (std::size_t i = 0; i < means_.size(); ++i) {
    if (std::exchange(means_[i], {}).memory) released_.push_back(i);
  }
  mean_bytes_ = 0;
  spare_.clear();
  scratch_ = {};
}

Operand Reducer::mean(std::size_t parameter) const {
  const Member& member = shard_plan_.members[parameter];
  return shard_operand(means_[parameter].on_device, real_dtype(member.gradient_dtype), member.own);
}

Operand Reducer::finished_mean(std::size_t parameter) const {
  const Member& member = shard_plan_.members[parameter];
  Operand finished =
      shard_operand(means_[parameter].memory.get(), real_dtype(member.gradient_dtype), member.own);
  finished.on_host = shard_plan_.means_on_host;
  return finished;
}

bool Reducer::sums_on_host(const ShardGroup& shard_group) const {
  // After a relay's or the communicator's own sum, the parts no longer tell who sent what.
  return device_.type == DeviceType::cpu && !shard_plan_.options.reduce_scatter &&
         !shard_group.nodes;
}

i64 Reducer::alone_bytes(const ShardGroup& shard_group) const {
  const i64 full = shard_plan_.bucket_bytes;
  return sums_on_host(shard_group) ? smaller(full, larger(full / 8, kLeastBorrowedBytes)) : full;
}

Marker Reducer::send(const Bucket& bucket, std::span<const Operand> gradients,
                     std::vector<StridedLayout> layouts, const std::shared_ptr<void>& owner,
                     AdaptiveTimeout* timeout, int threads) {
  const ShardGroup& shard_group = shard_plan_.shard_groups[bucket.shard_group];
  make_room(released_);
  released_.clear();
  Sources sources{{}, {.layouts = std::move(layouts), .threads = threads}};
  for (std::size_t i = 0; i < gradients.size(); ++i) {
    const std::size_t parameter = bucket.parameters[i];
    (sources.by_parameter[parameter] = gradients[i]).dtype = bucket.dtype;
    if (shard_plan_.options.stage == 1 && means_[parameter].filled) {
      ops_.clear(faults_.get() + parameter, sizeof(math::Faults));
    }
  }
  const bool borrows = owner && sums_on_host(shard_group) && gradients.size() == 1 &&
                       gradients[0].present && gradients[0].strided == kContiguous;
  Marker packed;
  for (const Message& message : cut_into_messages(shard_plan_, bucket, shard_plan_.bucket_bytes)) {
    StagingBuffer& staging = next_staging(timeout, threads);
    list_means(bucket, message, staging);
    if (borrows) {
      staging.borrowed = owner;
      send_borrowed(bucket, message, staging, gradients[0].data);
    } else if (shard_group.nodes) {
      packed = send_to_relays(bucket, message, staging, sources);
    } else {
      packed = send_packed(bucket, message, staging, sources);
    }
  }
  for (const std::size_t parameter : bucket.parameters) means_[parameter].filled = true;
  return packed;
}

void Reducer::list_means(const Bucket& bucket, const Message& message,
                         StagingBuffer& staging) const {
  const int own = shard_plan_.shard_groups[bucket.shard_group].position();
  for (const auto& [parameter, position, first, count, place] : message.segments) {
    if (position != own) continue;
    const bool adds = shard_plan_.options.stage == 2 && means_[parameter].filled;
    add_chunks(staging.means, {mean(parameter), first, count, place, adds ? 1 : 0});
    staging.parameters.resize(staging.means.size(), parameter);
  }
}

const std::shared_ptr<void>& Reducer::expect(const Bucket& bucket, const Message& message,
                                             StagingBuffer& staging) {
  const ShardGroup& shard_group = shard_plan_.shard_groups[bucket.shard_group];
  const std::size_t slots_bytes = shard_group.set_size * message.stride * size_of(bucket.dtype);
  const auto& memory = staging.buffer.at_least((staging.borrowed ? 1 : 2) * slots_bytes, ops_);
  staging.parts = {memory.get(), bucket.dtype,
                   shard_plan_.options.reduce_scatter ? 1 : shard_group.set_size, message.stride,
                   shard_group.set_size};
  staging.finds_faults = sums_on_host(shard_group);
  return memory;
}

Marker Reducer::pack(const Message& message, Sources& sources, void* memory,
                     const std::function<i64(int)>& start_of, bool counts_faults) {
  sources.list.chunks.clear();
  for (const auto& [parameter, position, first, count, place] : message.segments) {
    add_chunks(sources.list.chunks, {sources.by_parameter.at(parameter), first, count,
                                     start_of(position) + place, static_cast<i32>(parameter)});
  }
  ops_.pack(sources.list, memory, counts_faults ? faults_.get() : nullptr);
  return side_.mark();
}

Marker Reducer::send_to_relays(const Bucket& bucket, const Message& message, StagingBuffer& staging,
                               Sources& sources) {
  const NodeSum& node_sum = staging.node_sum.emplace(shard_plan_.shard_groups[bucket.shard_group],
                                                     bucket.dtype, message, staging.buffer, ops_);
  const auto start_of = [&](int position) { return node_sum.start_of(position); };
  Marker packed = pack(message, sources, node_sum.memory().get(), start_of, true);
  const int threads = sources.list.threads;
  Transfers transfers(node_sum.ranks());
  node_sum.add_first_hop(transfers);
  StagingBuffer* earlier = stagings_.size() > 1 ? &stagings_[stagings_.size() - 2] : nullptr;
  if (earlier != nullptr && earlier->on_first_hop && !earlier->collective->has_tags()) {
    end_first_hop(*earlier, transfers, threads);
    start(staging, node_sum.ranks(), both(node_sum.memory(), earlier->node_sum.value().memory()));
    earlier->collective = staging.collective;
  } else {
    start(staging, node_sum.ranks(), node_sum.memory());
  }
  staging.collective->exchange(std::move(transfers));
  staging.on_first_hop = true;
  if (!staging.collective->has_tags() && !shard_plan_.shard_groups[bucket.shard_group].only) {
    start_second_hop(staging, threads);
  }
  return packed;
}

AsyncCollective& Reducer::start(StagingBuffer& staging, Communicator& ranks,
                                std::shared_ptr<void> memory) {
  staging.collective = std::make_shared<AsyncCollective>(ranks, device_, ops_, std::move(memory));
  return *staging.collective;
}

void Reducer::end_first_hop(StagingBuffer& staging, Transfers& second_hop, int threads) {
  staging.on_first_hop = false;
  staging.collective->finish();
  staging.node_sum.value().add_second_hop(second_hop, scratch_, threads);
}

void Reducer::start_second_hop(StagingBuffer& staging, int threads) {
  const NodeSum& node_sum = staging.node_sum.value();
  Transfers transfers(node_sum.ranks());
  end_first_hop(staging, transfers, threads);
  start(staging, node_sum.ranks(), node_sum.memory()).exchange(std::move(transfers), kSecondHopTag);
}

void Reducer::relay_arrived(int threads) {
  for (StagingBuffer& staging : stagings_) {
    if (!staging.on_first_hop) continue;
    if (!staging.collective->has_tags() || !staging.collective->wait_for({})) return;
    start_second_hop(staging, threads);
  }
}

void Reducer::relay_all(AdaptiveTimeout& timeout, int threads) {
  for (StagingBuffer& staging : stagings_) {
    if (!staging.on_first_hop) continue;
    if (staging.collective->has_tags() && !timeout.wait_for(*staging.collective)) return;
    start_second_hop(staging, threads);
  }
}

void Reducer::cancel_untagged_hop() {
  if (stagings_.empty()) return;
  StagingBuffer& last = stagings_.back();
  if (!last.on_first_hop || last.collective->has_tags()) return;
  last.on_first_hop = false;
  last.means.clear();
}

Marker Reducer::send_packed(const Bucket& bucket, const Message& message, StagingBuffer& staging,
                            Sources& sources) {
  const ShardGroup& shard_group = shard_plan_.shard_groups[bucket.shard_group];
  const bool by_engine = shard_plan_.options.reduce_scatter;
  const auto& memory = expect(bucket, message, staging);
  const auto start_of = [&](int position) {
    // This rank's own slot need not travel, so it is packed among the incoming ones.
    const bool stays = position == shard_group.position() && !by_engine;
    return ((stays ? 0 : shard_group.set_size) + position) * message.stride;
  };
  Marker packed = pack(message, sources, memory.get(), start_of, !staging.finds_faults);

  std::vector<void*> pieces(shard_group.set_size);
  for (int position = 0; position < shard_group.set_size; ++position) {
    pieces[position] = at_offset<char>(memory.get(), start_of(position) * size_of(bucket.dtype));
  }
  if (by_engine) {
    start(staging, *shard_group.ranks, memory)
        .reduce_scatter(
            {pieces[0], memory.get(), static_cast<std::size_t>(message.stride), bucket.dtype});
  } else {
    exchange(shard_group, message, pieces, staging, memory);
  }
  return packed;
}

void Reducer::send_borrowed(const Bucket& bucket, const Message& message, StagingBuffer& staging,
                            void* gradient) {
  const ShardGroup& shard_group = shard_plan_.shard_groups[bucket.shard_group];
  const auto& memory = expect(bucket, message, staging);
  // With one parameter in the bucket, each slot has one segment at most.
  std::vector<void*> pieces(shard_group.set_size);
  for (const BucketSegment& segment : message.segments) {
    pieces[segment.position] = at_offset<char>(gradient, segment.first * size_of(bucket.dtype));
  }
  staging.parts.own_part = shard_group.position();
  staging.parts.own = pieces[shard_group.position()];
  exchange(shard_group, message, pieces, staging, both(memory, staging.borrowed));
}

void Reducer::exchange(const ShardGroup& shard_group, const Message& message,
                       std::span<void* const> pieces, StagingBuffer& staging,
                       std::shared_ptr<void> memory) {
  const int own = shard_group.position();
  const std::size_t size = size_of(staging.parts.dtype);
  void* slots = const_cast<void*>(staging.parts.data);
  std::vector<Bytes> to(shard_group.ranks->size());
  std::vector<Bytes> from(to.size());
  for (int position = 0; position < shard_group.set_size; ++position) {
    if (position == own) continue;
    to[shard_group.peer(position)] = {pieces[position], message.counts[position] * size};
    from[shard_group.peer(position)] = {at_offset<char>(slots, position * message.stride * size),
                                        message.counts[own] * size};
  }
  start(staging, *shard_group.ranks, std::move(memory)).exchange(std::move(to), std::move(from));
}

void Reducer::return_borrowed(AdaptiveTimeout& timeout, int threads) {
  const auto borrows = [](const StagingBuffer& staging) { return staging.borrowed != nullptr; };
  while (std::ranges::any_of(stagings_, borrows)) {
    if (!unload_oldest(&timeout, threads)) return;
  }
}

Reducer::StagingBuffer& Reducer::next_staging(AdaptiveTimeout* timeout, int threads) {
  while (stagings_.size() >= kMostInFlight) {
    if (!unload_oldest(timeout, threads)) break;
  }
  StagingBuffer& staging = stagings_.emplace_back();
  staging.before = std::exchange(rescales_, {});
  if (!spare_.empty()) {
    staging.buffer = std::move(spare_.front());
    spare_.pop_front();
  }
  return staging;
}

bool Reducer::unload_oldest(AdaptiveTimeout* timeout, int threads) {
  StagingBuffer& staging = stagings_.front();
  const auto arrives = [&] {
    return timeout == nullptr || !staging.collective || timeout->wait_for(*staging.collective);
  };
  if (staging.on_first_hop) {
    if (!arrives()) return false;
    start_second_hop(staging, threads);
  }
  relay_arrived(threads);  // Later messages can travel during the wait for this one.
  if (!arrives()) return false;
  apply(std::exchange(staging.before, {}), threads);
  if (staging.collective) {  // Empty if the collective failed to start.
    staging.collective->finish();
    staging.collective.reset();
    sum(staging, threads);
  }
  if (spare_.size() < kMostInFlight) {
    spare_.push_back(std::move(staging.buffer));
  } else {
    ops_.finish();  // A kernel may still read the buffer.
  }
  stagings_.pop_front();
  return true;
}

void Reducer::sum(StagingBuffer& staging, int threads) {
  const ChunkList means{std::move(staging.means), {}, threads};
  const Parts parts = staging.node_sum ? staging.node_sum->parts(scratch_, threads) : staging.parts;
  const MeasuredMeans found = ops_.measured_mean(parts, means, norm_kind_);
  const std::size_t senders = staging.finds_faults ? parts.count : 0;
  for (std::size_t i = 0; i < found.totals.size(); ++i) {
    measures_.add(staging.parameters[i], means.chunks[i], found.totals[i],
                  std::span(found.faults).subspan(i * senders, senders));
  }
}

void Reducer::apply(const Rescales& rescales, int threads) {
  for (const auto& [parameter, factor] : rescales) {
    const Range own = shard_plan_.members[parameter].own;
    ChunkList list{.threads = threads};
    const Start shard{mean(parameter), own.begin};
    add_copy(list, shard, shard, own.size());
    ops_.copy(list, math::Copy::scaled, factor);
    measures_.forget_totals(parameter);
  }
}

void Reducer::drop(std::size_t parameter) {
  means_[parameter].filled = false;
  ops_.clear(faults_.get() + parameter, sizeof(math::Faults));
}

void Reducer::poll() const {
  for (const StagingBuffer& staging : stagings_) {
    if (staging.collective) staging.collective->poll();
  }
}

void Reducer::finish(int threads) {
  while (!stagings_.empty()) unload_oldest(nullptr, threads);
  apply(std::exchange(rescales_, {}), threads);
}

void Reducer::average_sets(int shard_group, Indices parameters, int threads) {
  const ShardGroup& ranks = shard_plan_.shard_groups[shard_group];
  for (const std::size_t parameter : parameters) measures_.forget_totals(parameter);
  for (const DType dtype : {DType::float32, DType::float64}) {
    Bucket bucket{shard_group, dtype, {}};
    for (const std::size_t parameter : parameters) {
      if (mean(parameter).dtype == dtype) bucket.parameters.push_back(parameter);
    }
    // A rank sends only its own slot, so a message may be `set_size` times as large.
    const i64 bytes = shard_plan_.bucket_bytes * ranks.set_size;
    for (const Message& message : cut_into_messages(shard_plan_, bucket, bytes)) {
      average_sets(ranks, dtype, message, threads);
    }
  }
}

// Each replica averages one slice, and hands it to the others.
void Reducer::average_sets(const ShardGroup& shard_group, DType dtype, const Message& message,
                           int threads) {
  const std::size_t size = size_of(dtype);
  const int sets = shard_group.sets();
  const i64 count = message.counts[shard_group.position()];
  const i64 slice = divide_up(count, sets);
  if (spare_.empty()) spare_.emplace_back();
  const auto& memory = spare_.front().at_least(2 * sets * slice * size, ops_);
  const auto slot = [&](i64 index) { return at_offset<char>(memory.get(), index * slice * size); };

  ChunkList list{.threads = threads};
  for (const auto& [parameter, position, first, length, place] : message.segments) {
    if (position == shard_group.position())
      add_chunks(list.chunks, {mean(parameter), first, length, place});
  }
  ChunkList packed = list;
  add_chunks(packed.chunks, {{.dtype = dtype}, 0, sets * slice - count, count});
  for (const TensorChunk& chunk : std::vector(packed.chunks)) {
    const i64 own = shard_group.set() * slice;
    const i64 begin = std::max(chunk.place, own);
    const i64 end = std::min(chunk.place + chunk.count, own + slice);
    add_chunks(packed.chunks, {chunk.tensor, chunk.first + begin - chunk.place, end - begin,
                               sets * slice + begin});
  }
  ops_.pack(packed, memory.get(), nullptr);

  const auto swap = [&](const auto& leaving, int arrivals) {
    std::vector<Bytes> to(shard_group.ranks->size());
    std::vector<Bytes> from(to.size());
    for (int set = 0; set < sets; ++set) {
      if (set == shard_group.set()) continue;
      to[shard_group.replica(set)] = {slot(leaving(set)), slice * size};
      from[shard_group.replica(set)] = {slot(arrivals + set), slice * size};
    }
    AsyncCollective collective(*shard_group.ranks, device_, ops_, memory);
    collective.exchange(std::move(to), std::move(from));
    collective.finish();
  };
  swap([](int set) { return set; }, sets);
  ops_.mean(slot(sets), sets, slice, dtype, slot(shard_group.set()), threads);
  swap([&](int /*set*/) { return shard_group.set(); }, 0);
  ops_.unpack(list, memory.get());
}

void Reducer::reset(int threads) {
  finish(threads);
  for (std::size_t i = 0; i < means_.size(); ++i) {
    means_[i].filled = false;
    measures_.forget(i);
  }
  ops_.clear(faults_.get(), means_.size() * sizeof(math::Faults));
}

std::vector<math::Faults> Reducer::faults() {
  std::vector<math::Faults> found(means_.size());
  ops_.download(found.data(), faults_.get(), std::span(found).size_bytes());
  return found;
}

void Reducer::add_faults_from_receivers(std::span<math::Faults> sent) {
  // `drop` cannot do this, since a message that was in flight then is summed afterwards.
  for (std::size_t i = 0; i < means_.size(); ++i) {
    if (!filled(i)) measures_.forget(i);
  }
  for (const ShardGroup& group : shard_plan_.shard_groups) {
    if (sums_on_host(group)) measures_.return_faults(group, sent);
  }
}

std::size_t Reducer::buffer_bytes() const {
  std::size_t bytes = means_.size() * sizeof(math::Faults) + scratch_.bytes();
  for (const StagingBuffer& staging : stagings_) bytes += staging.buffer.bytes();
  for (const Buffer& buffer : spare_) bytes += buffer.bytes();
  return bytes;
}

}  // namespace halfstep::zero
