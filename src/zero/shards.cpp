#include "zero/shards.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <utility>

#include "core/cursor.h"
#include "core/text.h"

namespace halfstep::zero {
namespace {

std::unique_ptr<Tools> tools_on(Device device, const Allocator& allocator, void* stream) {
  auto tools = make_tools(device, allocator);
  tools->set_stream(stream);
  return tools;
}

std::size_t place_in(const Circle& circle, std::size_t parameter) {
  return std::ranges::lower_bound(circle.parameters, parameter) - circle.parameters.begin();
}

}  // namespace

Shards::Shards(Sharing given, Entries entries, const Allocator& allocator, void* stream)
    : sharing_(std::move(given)),
      device_(entries[0].weight.device),
      tools_(tools_on(device_, allocator, stream)),
      rounds_(sharing_, entries, *tools_),
      gatherer_(sharing_, *tools_) {}

Shards::~Shards() {
  try {
    tools_->set_stream(nullptr);  // The caller's may be gone.
    gatherer_.wait_for_all();     // The weights outlive the optimizer.
    rounds_.finish(1);
    tools_->finish();
  } catch (...) {  // NOLINT(bugprone-empty-catch): nothing more can arrive.
  }
}

void Shards::broadcast(Entries entries, const std::function<bool(std::size_t)>& is_new,
                       int threads) {
  for (const Circle& circle : sharing_.circles) {
    std::string own;
    for (const std::size_t parameter : circle.parameters) own += is_new(parameter) ? '1' : '0';
    const std::vector<std::string> out(circle.ranks->size(), circle.ranks->rank() == 0 ? own : "");
    const std::string chosen = exchange_texts(*circle.ranks, out)[0];

    for (const DType dtype : {DType::float16, DType::bfloat16, DType::float32, DType::float64}) {
      const i64 capacity = sharing_.options.bucket_bytes / static_cast<i64>(size_of(dtype));
      PieceList list{.pieces = {}, .walks = {}, .threads = threads};
      i64 filled = 0;
      for (std::size_t i = 0; i < chosen.size(); ++i) {
        const Entry& entry = entries[circle.parameters.at(i)];
        if (chosen[i] == '0' || entry.weight.dtype != dtype) continue;
        const Operand weight = operand_of(entry.weight, entry.order, entry.name, list.walks);
        for (i64 first = 0; first < entry.weight.elements();) {
          const i64 count = std::min(entry.weight.elements() - first, capacity - filled);
          add_pieces(list.pieces, {weight, first, count, filled});
          first += count;
          filled += count;
          if (filled == capacity) broadcast(circle, list, dtype, std::exchange(filled, 0));
        }
      }
      if (filled > 0) broadcast(circle, list, dtype, filled);
    }
  }
}

// In each turn, the ranks that have the values double.
void Shards::broadcast(const Circle& circle, PieceList& list, DType dtype, i64 count) {
  const int rank = circle.ranks->rank();
  const int size = circle.ranks->size();
  const auto memory = tools_->allocate(count * size_of(dtype));
  const Bytes bytes{memory.get(), count * size_of(dtype)};
  if (rank == 0) tools_->pack(list, memory.get(), nullptr);
  for (int have = 1; have < size; have *= 2) {
    std::vector<Bytes> to(size);
    std::vector<Bytes> from(size);
    if (rank < have && rank + have < size) to[rank + have] = bytes;
    if (rank >= have && rank < 2 * have) from[rank - have] = bytes;
    Parcel parcel(*circle.ranks, device_, *tools_, memory);
    parcel.exchange(std::move(to), std::move(from));
    parcel.finish();
  }
  if (rank != 0) tools_->unpack(list, memory.get());
  tools_->finish();
  list.pieces.clear();
}

void Shards::gather(std::size_t parameter, const TensorView& shard, const Tensor& whole, i64 per) {
  Member member = sharing_.members[parameter];
  const auto shrink = [per](Range& range) {
    range = {divide_up(range.begin, per), divide_up(range.end, per)};
  };
  shrink(member.own);
  for (Share& share : member.shares) shrink(share.elements);
  const Circle& circle = sharing_.circles[member.circle];
  void* own = at_offset<char>(whole.data, member.own.begin * size_of(whole.dtype));
  if (whole.device.type == DeviceType::cpu) {
    std::copy_n(static_cast<const char*>(shard.data), shard.bytes(), static_cast<char*>(own));
  } else if (shard.dtype == DType::uint8) {  // No kernel moves bytes.
    std::vector<char> bytes(shard.bytes());
    tools_->download(bytes.data(), shard.data, bytes.size());
    tools_->upload(own, bytes.data(), bytes.size());
  } else {
    // Only the bits matter.
    const DType dtype = shard.dtype == DType::int16 ? DType::bfloat16 : shard.dtype;
    PieceList list;
    add_pieces(list.pieces,
               {{.data = shard.data, .dtype = dtype, .present = true}, 0, shard.elements(), 0});
    tools_->pack(list, own, nullptr);
  }
  Parcel parcel(*circle.ranks, whole.device, *tools_, whole.owner);
  exchange_shards(parcel, circle, member, whole.data, whole.dtype);
  parcel.finish();
  tools_->finish();
}

bool Shards::on_all_ranks(std::size_t parameter, bool holds) {
  const Circle& circle = sharing_.circles[sharing_.members[parameter].circle];
  const std::size_t place = place_in(circle, parameter);
  const auto said = gather_values<u64>(*circle.ranks, 2 * place + (holds ? 1 : 0));
  const auto [low, high] = std::ranges::minmax(said);
  require(low / 2 == high / 2, "Under ZeRO all ranks must ask for the same parameter at once, but ",
          "they asked for numbers ", low / 2, " and ", high / 2, " of a data group.");
  return low % 2 == 1;
}

void Shards::join_norms(std::vector<double>& norms) {
  for (const Circle& circle : sharing_.circles) {
    const std::size_t count = circle.parameters.size();
    std::vector<double> all(count * circle.ranks->size());
    for (std::size_t i = 0; i < count; ++i) {
      all[count * circle.ranks->rank() + i] = norms[circle.parameters[i]];
    }
    circle.ranks->all_gather({all.data(), count * sizeof(double)});
    for (std::size_t i = 0; i < count; ++i) {
      double& norm = norms[circle.parameters[i]] = 0;
      for (int position = 0; position < circle.set_size; ++position) {
        norm = std::hypot(norm, all[count * circle.peer(position) + i]);
      }
    }
  }
}

}  // namespace halfstep::zero
