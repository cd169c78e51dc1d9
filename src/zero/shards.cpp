#include "zero/shards.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <utility>

#include "core/cursor.h"
#include "core/float_mode.h"
#include "core/text.h"

namespace halfstep::zero {
namespace {

std::unique_ptr<Tools> tools_on(Device device, const Allocator& allocator, void* stream) {
  auto tools = make_tools(device, allocator);
  tools->set_stream(stream);
  return tools;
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
  const std::size_t place = circle.place_of(parameter);
  const auto said = gather_values<u64>(*circle.ranks, 2 * place + (holds ? 1 : 0));
  const auto [low, high] = std::ranges::minmax(said);
  require(low / 2 == high / 2, "Under ZeRO all ranks must ask for the same parameter at once, but ",
          "they asked for numbers ", low / 2, " and ", high / 2, " of a data group.");
  return low % 2 == 1;
}

void Shards::join_norms(std::size_t index, std::span<double> norms, double norm_type) {
  const Circle& circle = sharing_.circles[index];
  std::vector<double> all(norms.size() * circle.ranks->size());
  std::ranges::copy(norms, all.begin() + std::ssize(norms) * circle.ranks->rank());
  circle.ranks->all_gather({all.data(), norms.size_bytes()});
  const DefaultFloatMode mode;
  for (std::size_t i = 0; i < norms.size(); ++i) {
    norms[i] = 0;
    for (int position = 0; position < circle.set_size; ++position) {
      norms[i] =
          math::joint_norm(norms[i], all[norms.size() * circle.peer(position) + i], norm_type);
    }
  }
}

}  // namespace halfstep::zero
