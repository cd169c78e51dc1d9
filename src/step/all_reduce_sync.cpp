// Averages gradients over data-parallel ranks.
//
// A bucket is cut into one shard for each rank. An all-to-all brings each rank everyone's copy of
// its shard, it sums them in rank order in a wider type, and an all-gather spreads the means. So
// 16-bit gradients travel as 16 bits, cannot overflow, and come out the same on every rank.
#include <algorithm>
#include <array>
#include <map>
#include <set>
#include <utility>

#include "backend/device_ops.h"
#include "comm/collectives.h"
#include "comm/device_link.h"
#include "core/cursor.h"
#include "core/text.h"
#include "step/gradient_sync.h"
#include "step/plan.h"
#include "step/state.h"

namespace halfstep {
namespace {

constexpr i64 kBucketBytes = i64{16} << 20;

// Flags that a rank sends for each gradient, in one byte.
constexpr char kPresent = 0x10;
constexpr char kWritable = 0x20;
constexpr char kAveraged = 0x40;
constexpr char kDTypeBits = 0x0F;

char offer_of(const std::optional<TensorView>& gradient, bool averaged) {
  if (!gradient) return 0;
  return static_cast<char>(kPresent | (may_overlap_itself(*gradient) ? 0 : kWritable) |
                           (averaged ? kAveraged : 0) | static_cast<int>(gradient->dtype));
}

/// All ranks' flags for one gradient, combined.
struct Agreement {
  std::optional<DType> dtype;
  bool in_place = true;
};

Agreement agreement_of(const Headers& offers, std::size_t place, const std::string& name) {
  Agreement agreement;
  for (std::size_t rank = 0; rank < offers.ranks(); ++rank) {
    const char offer = offers.flags(rank, place);
    agreement.in_place = agreement.in_place && (offer & kWritable) != 0;
    if ((offer & kPresent) == 0) continue;
    const auto dtype = static_cast<DType>(offer & kDTypeBits);
    require<StepError>(agreement.dtype.value_or(dtype) == dtype, "The gradient of '", name, "' is ",
                       agreement.dtype.value_or(dtype), " on one rank and ", dtype,
                       " on another, so it cannot be averaged.");
    agreement.dtype = dtype;
  }
  return agreement;
}

/// A mean goes in place only where all ranks can take it, and otherwise into a stand-in.
class AllReduceSync final : public GradientSync {
 public:
  using GradientSync::GradientSync;

  void add_memory(MemoryUse& use) const override { use.buffers += own_.bytes() + others_.bytes(); }
  void release_buffers() override { own_ = others_ = {}; }
  void gradient_changed(std::size_t parameter) override { averaged_.erase(parameter); }

  void edit_sent(Parameters& /*all*/, std::size_t parameter,
                 std::optional<double> factor) override {
    if (!factor) mixed_.erase(parameter);
  }
  [[nodiscard]] SentGradient sent(std::size_t parameter) const override {
    const auto found = mixed_.find(parameter);
    return {.history = found == mixed_.end() ? 0 : found->second};
  }
  void end_step(int /*threads*/) override { mixed_.clear(); }

  std::vector<Headers> meet(const SyncScope& scope,
                            std::span<const std::optional<Status>> own) override {
    const Parameters& parameters = scope.parameters;
    std::vector<Headers> headers(own.size());
    for (std::size_t p = 0; p < own.size(); ++p) {
      const auto& status = own[p];
      if (!status) continue;
      std::string offers;
      for (const std::size_t index : data_groups()[p].parameters) {
        offers += status->failed != 0
                      ? '\0'
                      : offer_of(parameters.at(index).gradient, averaged_.contains(index));
      }
      const std::string header = Headers::encode(*status, offers);
      headers[p] = Headers(gather_cut(*data_groups()[p].ranks, header, header.size()));
    }
    return headers;
  }

  [[nodiscard]] bool is_present(const Headers& headers, std::size_t place) const override {
    return headers.count(place, kPresent) > 0;
  }

  void average(const SyncScope& scope, std::size_t data_group, const Headers& headers,
               Indices places, Indices resent) override {
    const auto& [parameters, device, stand_ins, threads] = scope;
    std::vector<std::pair<std::size_t, Agreement>> agreements;
    for (const std::size_t place : places) {
      const std::size_t index = data_groups()[data_group].parameters[place];
      if (headers.count(place, kAveraged) < headers.ranks() ||
          std::ranges::binary_search(resent, index)) {
        agreements.emplace_back(index, agreement_of(headers, place, parameters.at(index).name));
      }
    }
    ChunkList list{.threads = threads};
    std::array<std::vector<Move>, 4> by_dtype;
    for (const auto& [index, agreement] : agreements) {
      if (!agreement.dtype) continue;
      const DType dtype = *agreement.dtype;
      const Entry& entry = parameters.at(index);
      Move move{gradient_of(entry, list.layouts), {}, entry.weight.elements()};
      move.from.dtype = dtype;
      if (agreement.in_place) {
        averaged_.insert(index);
        ++mixed_[index];
      } else {
        const auto memory = device.ops().allocate(move.count * size_of(dtype));
        stand_ins.put(index, tensor_like(entry, dtype, device.device(), memory, 0));
      }
      move.to = gradient_of(entry, list.layouts);
      by_dtype.at(static_cast<std::size_t>(dtype)).push_back(move);
    }
    for (const auto& moves : by_dtype)
      average_moves(*data_groups()[data_group].ranks, moves, list, device);
    if (!agreements.empty()) device.ops().finish();
  }

  void end_exchange(Parameters& /*all*/, bool for_step) override {
    if (for_step) averaged_.clear();
  }

 private:
  struct Move {
    Operand from;
    Operand to;
    i64 count;
  };

  void average_moves(Communicator& ranks, std::span<const Move> moves, ChunkList& list,
                     DeviceContext& device) {
    std::vector<TensorChunk> back;
    i64 filled = 0;
    for (const Move& move : moves) {
      const i64 capacity = kBucketBytes / static_cast<i64>(size_of(move.to.dtype));
      for (i64 first = 0; first < move.count;) {
        const i64 count = std::min(move.count - first, capacity - filled);
        add_chunks(list.chunks, {move.from, first, count, filled});
        add_chunks(back, {move.to, first, count, filled});
        first += count;
        filled += count;
        if (filled == capacity) average_bucket(ranks, std::exchange(filled, 0), list, back, device);
      }
    }
    if (filled > 0) average_bucket(ranks, filled, list, back, device);
  }

  void average_bucket(Communicator& ranks, i64 count, ChunkList& list,
                      std::vector<TensorChunk>& back, DeviceContext& device) {
    DeviceOps& ops = device.ops();
    const DType dtype = back[0].tensor.dtype;
    const i64 shard = divide_up(count, ranks.size());
    const std::size_t shard_bytes = shard * size_of(dtype);
    void* own = own_.at_least(shard_bytes * ranks.size(), ops).get();
    void* others = others_.at_least(shard_bytes * ranks.size(), ops).get();
    add_chunks(list.chunks, {{.dtype = dtype}, 0, shard * ranks.size() - count, count});
    ops.pack(list, own, nullptr);

    const std::vector<std::size_t> sizes(ranks.size(), shard_bytes);
    all_to_all_on(ranks, {own, sizes, others, sizes, device.device(), ops.stream()}, ops);
    ops.mean(others, ranks.size(), shard, dtype, at_offset<char>(own, shard_bytes * ranks.rank()),
             list.threads);
    all_gather_on(ranks, {own, shard_bytes, device.device(), ops.stream()},
                  [&]() -> DeviceOps& { return ops; });

    list.chunks = std::exchange(back, {});
    ops.unpack(list, own);
    list.chunks.clear();
  }

  std::set<std::size_t> averaged_;  // Gradients that already hold their mean.
  // How often each gradient was averaged in place since it was cleared. It is equal on all ranks,
  // unless one has cleared a gradient that the others still hold a part of.
  std::map<std::size_t, u64> mixed_;
  Buffer own_;
  Buffer others_;
};

}  // namespace

std::unique_ptr<GradientSync> make_all_reduce_sync(std::vector<DataGroup> data_groups) {
  return std::make_unique<AllReduceSync>(std::move(data_groups));
}

}  // namespace halfstep
