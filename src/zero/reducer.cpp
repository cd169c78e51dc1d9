#include "zero/reducer.h"

#include <algorithm>
#include <utility>

#include "core/cursor.h"

namespace halfstep::zero {
namespace {

// While one message is summed and one is packed, one travels.
constexpr std::size_t kMostInFlight = 3;

}  // namespace

Reducer::Reducer(const ShardPlan& shard_plan, Device device, DeviceOps& ops)
    : shard_plan_(shard_plan),
      device_(device),
      ops_(ops),
      means_(shard_plan.members.size()),
      faults_(std::static_pointer_cast<math::Faults>(
          ops.allocate(means_.size() * sizeof(math::Faults)))) {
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
  const auto slab = ops_.allocate(cursor.end());
  mean_bytes_ += cursor.end();
  for (const auto& [parameter, offset] : offsets) {
    means_[parameter].memory = {slab, at_offset<char>(slab.get(), offset)};
  }
}

Operand Reducer::mean(std::size_t parameter) const {
  const Member& member = shard_plan_.members[parameter];
  return shard_operand(means_[parameter].memory.get(), real_dtype(member.gradient_dtype),
                       member.own);
}

void Reducer::send(const Bucket& bucket, std::span<const Operand> gradients,
                   std::vector<StridedLayout> layouts, Patience* patience, int threads) {
  std::map<std::size_t, Operand> by_parameter;
  for (std::size_t i = 0; i < gradients.size(); ++i) {
    const std::size_t parameter = bucket.parameters[i];
    (by_parameter[parameter] = gradients[i]).dtype = bucket.dtype;
    if (shard_plan_.options.stage == 1 && means_[parameter].filled) {
      ops_.clear(faults_.get() + parameter, sizeof(math::Faults));
    }
  }
  ChunkList list{.layouts = std::move(layouts), .threads = threads};
  for (const Message& message :
       cut_into_messages(shard_plan_, bucket, shard_plan_.options.bucket_bytes)) {
    send(bucket, message, next_staging(patience, threads), list, by_parameter);
  }
  for (const std::size_t parameter : bucket.parameters) means_[parameter].filled = true;
}

void Reducer::send(const Bucket& bucket, const Message& message, StagingBuffer& staging,
                   ChunkList& gradients, const std::map<std::size_t, Operand>& by_parameter) {
  const ShardGroup& shard_group = shard_plan_.shard_groups[bucket.shard_group];
  const bool by_engine = shard_plan_.options.reduce_scatter;
  const int own = shard_group.position();
  const std::size_t size = size_of(bucket.dtype);
  const i64 arrivals = shard_group.set_size * message.stride;
  const auto& memory = staging.buffer.at_least(2 * arrivals * size, ops_);
  const auto slot = [&](i64 start, int position) {
    return at_offset<char>(memory.get(), (start + position * message.stride) * size);
  };

  gradients.chunks.clear();
  for (const auto& [parameter, position, first, count, place] : message.stretches) {
    // This rank's own slot need not travel.
    const i64 start = (position == own && !by_engine ? arrivals : 0) + position * message.stride;
    add_chunks(gradients.chunks, {by_parameter.at(parameter), first, count, start + place,
                                  static_cast<i32>(parameter)});
    if (position != own) continue;
    const bool adds = shard_plan_.options.stage == 2 && means_[parameter].filled;
    add_chunks(staging.means, {mean(parameter), first, count, place, adds ? 1 : 0});
  }
  ops_.pack(gradients, memory.get(), faults_.get());

  staging.parts = {slot(arrivals, 0), bucket.dtype, by_engine ? 1 : shard_group.set_size,
                   message.stride, shard_group.set_size};
  AsyncCollective& collective =
      staging.collective.emplace(*shard_group.ranks, device_, ops_, memory);
  if (by_engine) {
    return collective.reduce_scatter(
        {memory.get(), slot(arrivals, 0), static_cast<std::size_t>(message.stride), bucket.dtype});
  }
  std::vector<Bytes> to(shard_group.ranks->size());
  std::vector<Bytes> from(to.size());
  for (int position = 0; position < shard_group.set_size; ++position) {
    if (position == own) continue;
    to[shard_group.peer(position)] = {slot(0, position), message.counts[position] * size};
    from[shard_group.peer(position)] = {slot(arrivals, position), message.counts[own] * size};
  }
  collective.exchange(std::move(to), std::move(from));
}

Reducer::StagingBuffer& Reducer::next_staging(Patience* patience, int threads) {
  while (stagings_.size() >= kMostInFlight) {
    const auto& oldest = stagings_.front().collective;
    if (patience != nullptr && oldest && !patience->wait_for(*oldest)) break;
    unload_oldest(threads);
  }
  StagingBuffer& staging = stagings_.emplace_back();
  staging.before = std::exchange(rescales_, {});
  if (!spare_.empty()) {
    staging.buffer = std::move(spare_.front());
    spare_.pop_front();
  }
  return staging;
}

void Reducer::unload_oldest(int threads) {
  StagingBuffer& staging = stagings_.front();
  const ChunkList means{std::exchange(staging.means, {}), {}, threads};
  apply(std::exchange(staging.before, {}), threads);
  if (staging.collective) {  // Empty if the collective failed to start.
    staging.collective->finish();
    staging.collective.reset();
    ops_.wide_mean(staging.parts, means);
  }
  if (spare_.size() < kMostInFlight) {
    spare_.push_back(std::move(staging.buffer));
  } else {
    ops_.finish();  // A kernel may still read the buffer.
  }
  stagings_.pop_front();
}

void Reducer::apply(const Rescales& rescales, int threads) {
  for (const auto& [parameter, factor] : rescales) {
    const Range own = shard_plan_.members[parameter].own;
    ChunkList list{.threads = threads};
    const Start shard{mean(parameter), own.begin};
    add_copy(list, shard, shard, own.size());
    ops_.copy(list, math::Copy::scaled, factor);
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
  while (!stagings_.empty()) unload_oldest(threads);
  apply(std::exchange(rescales_, {}), threads);
}

void Reducer::average_sets(int shard_group, Indices parameters, int threads) {
  const ShardGroup& ranks = shard_plan_.shard_groups[shard_group];
  for (const DType dtype : {DType::float32, DType::float64}) {
    Bucket bucket{shard_group, dtype, {}};
    for (const std::size_t parameter : parameters) {
      if (mean(parameter).dtype == dtype) bucket.parameters.push_back(parameter);
    }
    // A rank sends only its own slot, so a message may be `set_size` times as large.
    const i64 bytes = shard_plan_.options.bucket_bytes * ranks.set_size;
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
  for (const auto& [parameter, position, first, length, place] : message.stretches) {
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
  for (Mean& mean : means_) mean.filled = false;
  ops_.clear(faults_.get(), means_.size() * sizeof(math::Faults));
}

std::vector<math::Faults> Reducer::faults() {
  std::vector<math::Faults> found(means_.size());
  ops_.download(found.data(), faults_.get(), std::span(found).size_bytes());
  return found;
}

std::size_t Reducer::buffer_bytes() const {
  std::size_t bytes = means_.size() * sizeof(math::Faults);
  for (const StagingBuffer& staging : stagings_) bytes += staging.buffer.bytes();
  for (const Buffer& buffer : spare_) bytes += buffer.bytes();
  return bytes;
}

}  // namespace halfstep::zero
