#include "zero/reducer.h"

#include <algorithm>
#include <map>
#include <utility>

#include "core/cursor.h"

namespace halfstep::zero {
namespace {

// While one message is summed and one is packed, one travels.
constexpr std::size_t kBerths = 3;

}  // namespace

Reducer::Reducer(const Sharing& sharing, Device device, Tools& tools)
    : sharing_(sharing),
      device_(device),
      tools_(tools),
      means_(sharing.members.size()),
      faults_(tools.allocate(means_.size() * sizeof(math::Faults))) {
  reset(1);
}

void Reducer::make_room(std::span<const std::size_t> parameters) {
  Cursor cursor;
  std::vector<std::pair<std::size_t, std::size_t>> offsets;
  for (const std::size_t parameter : parameters) {
    const Member& member = sharing_.members[parameter];
    if (member.circle < 0 || means_[parameter].memory) continue;
    const std::size_t bytes = member.own.size() * size_of(real_dtype(member.gradient_dtype));
    offsets.emplace_back(parameter, cursor.take(bytes));
  }
  if (offsets.empty()) return;
  const auto slab = tools_.allocate(cursor.end());
  mean_bytes_ += cursor.end();
  for (const auto& [parameter, offset] : offsets) {
    means_[parameter].memory = {slab, at_offset<char>(slab.get(), offset)};
  }
}

Operand Reducer::mean(std::size_t parameter) const {
  const Member& member = sharing_.members[parameter];
  return shard_operand(means_[parameter].memory.get(), real_dtype(member.gradient_dtype),
                       member.own);
}

void Reducer::send(const Bucket& bucket, std::span<const Operand> gradients,
                   std::vector<Walk> walks, Patience* patience, int threads) {
  std::map<std::size_t, Operand> by_parameter;
  for (std::size_t i = 0; i < gradients.size(); ++i) {
    const std::size_t parameter = bucket.parameters[i];
    (by_parameter[parameter] = gradients[i]).dtype = bucket.dtype;
    if (sharing_.options.stage == 1 && means_[parameter].filled) {
      tools_.clear(faults_on_device() + parameter, sizeof(math::Faults));
    }
  }
  PieceList list{.pieces = {}, .walks = std::move(walks), .threads = threads};
  for (const Message& message :
       cut_into_messages(sharing_, bucket, sharing_.options.bucket_bytes)) {
    send(bucket, message, next_berth(patience, threads), list,
         [&](std::size_t parameter) { return by_parameter[parameter]; });
  }
  for (const std::size_t parameter : bucket.parameters) means_[parameter].filled = true;
}

void Reducer::send(const Bucket& bucket, const Message& message, Berth& berth, PieceList& gradients,
                   const std::function<Operand(std::size_t)>& gradient_of) {
  const Circle& circle = sharing_.circles[bucket.circle];
  const bool by_engine = sharing_.options.reduce_scatter;
  const int own = circle.position();
  const std::size_t size = size_of(bucket.dtype);
  const i64 arrivals = circle.set_size * message.stride;
  const auto& memory = berth.buffer.at_least(2 * arrivals * size, tools_);
  const auto slot = [&](i64 start, int position) {
    return at_offset<char>(memory.get(), (start + position * message.stride) * size);
  };

  gradients.pieces.clear();
  for (const auto& [parameter, position, first, count, place] : message.stretches) {
    // This rank's own slot need not travel.
    const i64 start = (position == own && !by_engine ? arrivals : 0) + position * message.stride;
    add_pieces(gradients.pieces,
               {gradient_of(parameter), first, count, start + place, static_cast<i32>(parameter)});
    if (position != own) continue;
    const bool adds = sharing_.options.stage == 2 && means_[parameter].filled;
    add_pieces(berth.means, {mean(parameter), first, count, place, adds ? 1 : 0});
  }
  tools_.pack(gradients, memory.get(), faults_on_device());

  berth.parts = {slot(arrivals, 0), bucket.dtype, by_engine ? 1 : circle.set_size, message.stride,
                 circle.set_size};
  Parcel& parcel = berth.parcel.emplace(*circle.ranks, device_, tools_, memory);
  if (by_engine) {
    return parcel.reduce_scatter(
        {memory.get(), slot(arrivals, 0), static_cast<std::size_t>(message.stride), bucket.dtype});
  }
  std::vector<Bytes> to(circle.ranks->size());
  std::vector<Bytes> from(to.size());
  for (int position = 0; position < circle.set_size; ++position) {
    if (position == own) continue;
    to[circle.peer(position)] = {slot(0, position), message.counts[position] * size};
    from[circle.peer(position)] = {slot(arrivals, position), message.counts[own] * size};
  }
  parcel.exchange(std::move(to), std::move(from));
}

Reducer::Berth& Reducer::next_berth(Patience* patience, int threads) {
  while (berths_.size() >= kBerths) {
    const auto& oldest = berths_.front().parcel;
    if (patience != nullptr && oldest && !patience->wait_for(*oldest)) break;
    unload_oldest(threads);
  }
  Berth& berth = berths_.emplace_back();
  berth.before = std::exchange(rescales_, {});
  if (!spare_.empty()) {
    berth.buffer = std::move(spare_.front());
    spare_.pop_front();
  }
  return berth;
}

void Reducer::unload_oldest(int threads) {
  Berth& berth = berths_.front();
  const PieceList means{std::exchange(berth.means, {}), {}, threads};
  apply(std::exchange(berth.before, {}), threads);
  if (berth.parcel) {  // Otherwise it failed to start.
    berth.parcel->finish();
    berth.parcel.reset();
    tools_.wide_mean(berth.parts, means);
  }
  if (spare_.size() < kBerths) {
    spare_.push_back(std::move(berth.buffer));
  } else {
    tools_.finish();  // A kernel may still read the buffer.
  }
  berths_.pop_front();
}

void Reducer::apply(const Rescales& rescales, int threads) {
  for (const auto& [parameter, factor] : rescales) {
    const Range own = sharing_.members[parameter].own;
    PieceList list{.pieces = {}, .walks = {}, .threads = threads};
    const Start shard{mean(parameter), own.begin};
    add_copy(list, shard, shard, own.size());
    tools_.copy(list, math::Copy::scaled, factor);
  }
}

void Reducer::drop(std::size_t parameter) {
  means_[parameter].filled = false;
  tools_.clear(faults_on_device() + parameter, sizeof(math::Faults));
}

void Reducer::poll() const {
  for (const Berth& berth : berths_) {
    if (berth.parcel) berth.parcel->poll();
  }
}

void Reducer::finish(int threads) {
  while (!berths_.empty()) unload_oldest(threads);
  apply(std::exchange(rescales_, {}), threads);
}

void Reducer::average_sets(int circle, std::span<const std::size_t> parameters, int threads) {
  const Circle& ranks = sharing_.circles[circle];
  for (const DType dtype : {DType::float32, DType::float64}) {
    Bucket bucket{circle, dtype, {}};
    for (const std::size_t parameter : parameters) {
      if (mean(parameter).dtype == dtype) bucket.parameters.push_back(parameter);
    }
    // A rank sends only its own slot of these.
    const i64 bytes = sharing_.options.bucket_bytes * ranks.set_size;
    for (const Message& message : cut_into_messages(sharing_, bucket, bytes)) {
      average_sets(ranks, dtype, message, threads);
    }
  }
}

// Each replica averages one slice, and hands it to the others.
void Reducer::average_sets(const Circle& circle, DType dtype, const Message& message, int threads) {
  const std::size_t size = size_of(dtype);
  const int sets = circle.sets();
  const i64 count = message.counts[circle.position()];
  const i64 slice = divide_up(count, sets);
  if (spare_.empty()) spare_.emplace_back();
  const auto& memory = spare_.front().at_least(2 * sets * slice * size, tools_);
  const auto slot = [&](i64 index) { return at_offset<char>(memory.get(), index * slice * size); };

  PieceList list{.pieces = {}, .walks = {}, .threads = threads};
  for (const auto& [parameter, position, first, length, place] : message.stretches) {
    if (position == circle.position())
      add_pieces(list.pieces, {mean(parameter), first, length, place});
  }
  PieceList packed = list;
  add_pieces(packed.pieces, {{.dtype = dtype}, 0, sets * slice - count, count});
  for (const Piece& piece : std::vector(packed.pieces)) {
    const i64 own = circle.set() * slice;
    const i64 begin = std::max(piece.place, own);
    const i64 end = std::min(piece.place + piece.count, own + slice);
    add_pieces(packed.pieces, {piece.tensor, piece.first + begin - piece.place, end - begin,
                               sets * slice + begin});
  }
  tools_.pack(packed, memory.get(), nullptr);

  const auto swap = [&](const auto& leaving, int arrivals) {
    std::vector<Bytes> to(circle.ranks->size());
    std::vector<Bytes> from(to.size());
    for (int set = 0; set < sets; ++set) {
      if (set == circle.set()) continue;
      to[circle.replica(set)] = {slot(leaving(set)), slice * size};
      from[circle.replica(set)] = {slot(arrivals + set), slice * size};
    }
    Parcel parcel(*circle.ranks, device_, tools_, memory);
    parcel.exchange(std::move(to), std::move(from));
    parcel.finish();
  };
  swap([](int set) { return set; }, sets);
  tools_.mean(slot(sets), sets, slice, dtype, slot(circle.set()), threads);
  swap([&](int /*set*/) { return circle.set(); }, 0);
  tools_.unpack(list, memory.get());
}

void Reducer::reset(int threads) {
  finish(threads);
  for (Mean& mean : means_) mean.filled = false;
  tools_.clear(faults_.get(), means_.size() * sizeof(math::Faults));
}

std::vector<math::Faults> Reducer::faults() {
  std::vector<math::Faults> found(means_.size());
  tools_.download(found.data(), faults_.get(), std::span(found).size_bytes());
  return found;
}

std::size_t Reducer::buffer_bytes() const {
  std::size_t bytes = means_.size() * sizeof(math::Faults);
  for (const Berth& berth : berths_) bytes += berth.buffer.bytes();
  for (const Buffer& buffer : spare_) bytes += buffer.bytes();
  return bytes;
}

}  // namespace halfstep::zero
