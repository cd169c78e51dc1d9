#include "zero/reducer.h"

#include <algorithm>
#include <array>
#include <utility>

#include "core/cursor.h"

namespace halfstep::zero {
namespace {

// While one message is summed and one is packed, one travels.
constexpr std::size_t kMostInFlight = 3;
// Below this size, packing a gradient costs less than sending it in its own message.
constexpr i64 kLeastBorrowedBytes = i64{256} << 10;

}  // namespace

Reducer::Reducer(const ShardPlan& shard_plan, Device device, DeviceOps& ops, double norm_type)
    : shard_plan_(shard_plan),
      device_(device),
      ops_(ops),
      norm_kind_(math::kind_of_norm(norm_type)),
      sums_on_host_(device.type == DeviceType::cpu && !shard_plan.options.reduce_scatter),
      measures_(shard_plan),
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

i64 Reducer::alone_bytes() const {
  const i64 full = shard_plan_.options.bucket_bytes;
  return sums_on_host_ ? smaller(full, larger(full / 8, kLeastBorrowedBytes)) : full;
}

void Reducer::send(const Bucket& bucket, std::span<const Operand> gradients,
                   std::vector<StridedLayout> layouts, std::shared_ptr<void> owner,
                   Patience* patience, int threads) {
  std::map<std::size_t, Operand> by_parameter;
  for (std::size_t i = 0; i < gradients.size(); ++i) {
    const std::size_t parameter = bucket.parameters[i];
    (by_parameter[parameter] = gradients[i]).dtype = bucket.dtype;
    if (shard_plan_.options.stage == 1 && means_[parameter].filled) {
      ops_.clear(faults_.get() + parameter, sizeof(math::Faults));
    }
  }
  const bool borrows = owner && sums_on_host_ && gradients.size() == 1 && gradients[0].present &&
                       gradients[0].strided == kContiguous;
  ChunkList list{.layouts = std::move(layouts), .threads = threads};
  for (const Message& message :
       cut_into_messages(shard_plan_, bucket, shard_plan_.options.bucket_bytes)) {
    StagingBuffer& staging = next_staging(patience, threads);
    if (borrows) {
      staging.borrowed = owner;
      send_borrowed(bucket, message, staging, gradients[0].data);
    } else {
      send_packed(bucket, message, staging, list, by_parameter);
    }
  }
  for (const std::size_t parameter : bucket.parameters) means_[parameter].filled = true;
}

const std::shared_ptr<void>& Reducer::expect(const Bucket& bucket, const Message& message,
                                             StagingBuffer& staging) {
  const ShardGroup& shard_group = shard_plan_.shard_groups[bucket.shard_group];
  const std::size_t slots_bytes = shard_group.set_size * message.stride * size_of(bucket.dtype);
  const auto& memory = staging.buffer.at_least((staging.borrowed ? 1 : 2) * slots_bytes, ops_);
  staging.parts = {memory.get(), bucket.dtype,
                   shard_plan_.options.reduce_scatter ? 1 : shard_group.set_size, message.stride,
                   shard_group.set_size};
  for (const auto& [parameter, position, first, count, place] : message.stretches) {
    if (position != shard_group.position()) continue;
    const bool adds = shard_plan_.options.stage == 2 && means_[parameter].filled;
    add_chunks(staging.means, {mean(parameter), first, count, place, adds ? 1 : 0});
    staging.parameters.resize(staging.means.size(), parameter);
  }
  return memory;
}

void Reducer::send_packed(const Bucket& bucket, const Message& message, StagingBuffer& staging,
                          ChunkList& gradients,
                          const std::map<std::size_t, Operand>& by_parameter) {
  const ShardGroup& shard_group = shard_plan_.shard_groups[bucket.shard_group];
  const bool by_engine = shard_plan_.options.reduce_scatter;
  const auto& memory = expect(bucket, message, staging);
  const auto start_of = [&](int position) {
    // This rank's own slot need not travel, so it is packed among the incoming ones.
    const bool stays = position == shard_group.position() && !by_engine;
    return ((stays ? 0 : shard_group.set_size) + position) * message.stride;
  };
  gradients.chunks.clear();
  for (const auto& [parameter, position, first, count, place] : message.stretches) {
    add_chunks(gradients.chunks, {by_parameter.at(parameter), first, count,
                                  start_of(position) + place, static_cast<i32>(parameter)});
  }
  ops_.pack(gradients, memory.get(), sums_on_host_ ? nullptr : faults_.get());

  std::vector<void*> pieces(shard_group.set_size);
  for (int position = 0; position < shard_group.set_size; ++position) {
    pieces[position] = at_offset<char>(memory.get(), start_of(position) * size_of(bucket.dtype));
  }
  if (!by_engine) return exchange(shard_group, message, pieces, staging, memory);
  staging.collective.emplace(*shard_group.ranks, device_, ops_, memory)
      .reduce_scatter(
          {pieces[0], memory.get(), static_cast<std::size_t>(message.stride), bucket.dtype});
}

void Reducer::send_borrowed(const Bucket& bucket, const Message& message, StagingBuffer& staging,
                            void* gradient) {
  const ShardGroup& shard_group = shard_plan_.shard_groups[bucket.shard_group];
  const auto& memory = expect(bucket, message, staging);
  // With one parameter in the bucket, each slot has one stretch at most.
  std::vector<void*> pieces(shard_group.set_size);
  for (const BucketSegment& stretch : message.stretches) {
    pieces[stretch.position] = at_offset<char>(gradient, stretch.first * size_of(bucket.dtype));
  }
  staging.parts.own_part = shard_group.position();
  staging.parts.own = pieces[shard_group.position()];
  exchange(
      shard_group, message, pieces, staging,
      std::make_shared<std::array<std::shared_ptr<void>, 2>>(std::array{memory, staging.borrowed}));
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
  staging.collective.emplace(*shard_group.ranks, device_, ops_, std::move(memory))
      .exchange(std::move(to), std::move(from));
}

void Reducer::return_borrowed(Patience& patience, int threads) {
  const auto borrows = [](const StagingBuffer& staging) { return staging.borrowed != nullptr; };
  while (std::ranges::any_of(stagings_, borrows)) {
    const auto& oldest = stagings_.front().collective;
    if (oldest && !patience.wait_for(*oldest)) return;
    unload_oldest(threads);
  }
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
}

void Reducer::sum(StagingBuffer& staging, int threads) {
  const ChunkList means{std::move(staging.means), {}, threads};
  const MeasuredMeans found = ops_.measured_mean(staging.parts, means, norm_kind_);
  // After the communicator's own reduce-scatter, the parts no longer tell who sent what.
  const std::size_t senders = sums_on_host_ ? staging.parts.count : 0;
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
  while (!stagings_.empty()) unload_oldest(threads);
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
  if (!sums_on_host_) return;
  // `drop` cannot do this, since a message that was in flight then is summed afterwards.
  for (std::size_t i = 0; i < means_.size(); ++i) {
    if (!filled(i)) measures_.forget(i);
  }
  for (const ShardGroup& group : shard_plan_.shard_groups) measures_.return_faults(group, sent);
}

std::size_t Reducer::buffer_bytes() const {
  std::size_t bytes = means_.size() * sizeof(math::Faults);
  for (const StagingBuffer& staging : stagings_) bytes += staging.buffer.bytes();
  for (const Buffer& buffer : spare_) bytes += buffer.bytes();
  return bytes;
}

}  // namespace halfstep::zero
