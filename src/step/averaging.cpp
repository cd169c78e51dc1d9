#include "step/averaging.h"

#include <algorithm>
#include <array>
#include <utility>

#include "comm/device_link.h"
#include "comm/wire.h"
#include "core/cursor.h"
#include "core/text.h"
#include "layout/part.h"
#include "step/plan.h"
#include "step/state.h"

namespace halfstep {
namespace {

// What a rank says of each gradient, in one byte.
constexpr char kPresent = 0x10;
constexpr char kWritable = 0x20;
constexpr char kDTypeBits = 0x0F;

std::string offers_of(const Parameters& parameters, std::span<const std::size_t> indices) {
  std::string offers;
  for (const std::size_t index : indices) {
    const auto& gradient = parameters.at(index).gradient;
    const int writable = gradient && !may_overlap_itself(*gradient) ? kWritable : 0;
    offers +=
        static_cast<char>(gradient ? kPresent | writable | static_cast<int>(gradient->dtype) : 0);
  }
  return offers;
}

/// What all ranks' offers of one gradient come to.
struct Deal {
  std::optional<DType> dtype;
  bool in_place = true;
};

Deal deal_of(const std::vector<std::string>& offers, std::size_t position,
             const std::string& name) {
  Deal deal;
  for (const std::string& rank : offers) {
    const char offer = rank[position];
    deal.in_place = deal.in_place && (offer & kWritable) != 0;
    if ((offer & kPresent) == 0) continue;
    const auto dtype = static_cast<DType>(offer & kDTypeBits);
    require<StepError>(deal.dtype.value_or(dtype) == dtype, "The gradient of '", name, "' is ",
                       deal.dtype.value_or(dtype), " on one rank and ", dtype,
                       " on another, so it cannot be averaged.");
    deal.dtype = dtype;
  }
  return deal;
}

}  // namespace

StandIns::~StandIns() {
  for (auto& replaced : replaced_) {
    parameters_.swap_gradient(replaced.parameter, replaced.callers);
  }
}

void StandIns::put(std::size_t parameter, Tensor gradient) {
  Replaced& replaced = replaced_.emplace_back(Replaced{parameter, gradient, std::move(gradient)});
  parameters_.swap_gradient(parameter, replaced.callers);
}

Averager::Averager(const Parallel& parallel, const Parameters& parameters,
                   std::span<const Placement> placements) {
  // A pool for each group, even an empty one, so that all ranks have the same pools.
  for (std::size_t g = 0; g < parameters.hyperparameters().size(); ++g) {
    const bool own = g < parallel.group_data.size() && parallel.group_data[g];
    const auto& ranks = own ? parallel.group_data[g] : parallel.data;
    if (!ranks || ranks->size() == 1) continue;
    auto pool = std::ranges::find(pools_, ranks, &Pool::ranks);
    if (pool == pools_.end()) pool = pools_.insert(pool, {ranks, {}});
    for (std::size_t i = 0; i < placements.size(); ++i) {
      const bool in_group = static_cast<std::size_t>(parameters.at(i).group) == g;
      if (in_group && !placements[i].instance_guessed) pool->parameters.push_back(i);
    }
  }
}

void Averager::check(const Parameters& parameters, std::span<const Placement> placements,
                     std::string_view advice) const {
  std::string problem;
  for (const Pool& pool : pools_) {
    Writer list;
    for (const std::size_t index : pool.parameters) {
      const Entry& entry = parameters.at(index);
      const Placement& placement = placements[index];
      const u64 part = hash_of(cat(encode(part_of(placement, entry.weight)), placement.instance));
      list.text(cat("'", placement.name, "' (shape ", entry.weight.shape, ", strides ",
                    dense_strides(entry.weight.shape, entry.order), ", part ", part % 100000, ")"));
    }
    if (const auto difference = first_difference(*pool.ranks, list.bytes())) {
      problem =
          cat("Ranks that average gradients must hold the same parts of the same parameters, ",
              "in one order, but rank 0 of a data group has ", difference->first,
              " where its rank ", difference->rank, " has ", difference->other, ".", advice);
    }
  }
  require(problem.empty(), problem);
}

void Averager::average(Parameters& parameters, Workbench& bench, int threads, StandIns& stand_ins,
                       std::optional<Failure>& failure) {
  for (const Pool& pool : pools_) {
    const std::size_t count = pool.parameters.size();
    const auto offers = gather_cut(
        *pool.ranks, failure ? "" : offers_of(parameters, pool.parameters) + '.', count + 1);
    if (std::ranges::any_of(offers, [&](const auto& offer) { return offer.size() <= count; })) {
      continue;  // The step's own collective will tell of it.
    }
    std::vector<Deal> deals;
    try {
      for (std::size_t i = 0; i < count; ++i) {
        deals.push_back(deal_of(offers, i, parameters.at(pool.parameters[i]).name));
      }
    } catch (const StepError& error) {
      failure.emplace(error);
      continue;
    }

    PieceList list{.pieces = {}, .walks = {}, .threads = threads};
    std::array<std::vector<Move>, 4> by_dtype;
    for (std::size_t i = 0; i < count; ++i) {
      if (!deals[i].dtype) continue;
      const DType dtype = *deals[i].dtype;
      const Entry& entry = parameters.at(pool.parameters[i]);
      Move move{gradient_of(entry, list.walks), {}, entry.weight.elements()};
      move.from.dtype = dtype;
      if (!deals[i].in_place) {
        const auto memory = bench.tools().allocate(move.count * size_of(dtype));
        stand_ins.put(pool.parameters[i], tensor_like(entry, dtype, bench.device(), memory, 0));
      }
      move.to = gradient_of(entry, list.walks);
      by_dtype.at(static_cast<std::size_t>(dtype)).push_back(move);
    }
    for (const auto& moves : by_dtype) average_moves(*pool.ranks, moves, list, bench);
    if (count > 0) bench.tools().finish();
  }
}

void Averager::average_moves(Communicator& ranks, std::span<const Move> moves, PieceList& list,
                             Workbench& bench) {
  std::vector<Piece> back;
  i64 filled = 0;
  for (const Move& move : moves) {
    const i64 capacity = kBucketBytes / static_cast<i64>(size_of(move.to.dtype));
    for (i64 first = 0; first < move.count;) {
      const i64 count = std::min(move.count - first, capacity - filled);
      add_pieces(list.pieces, {move.from, first, count, filled});
      add_pieces(back, {move.to, first, count, filled});
      first += count;
      filled += count;
      if (filled == capacity) average_bucket(ranks, std::exchange(filled, 0), list, back, bench);
    }
  }
  if (filled > 0) average_bucket(ranks, filled, list, back, bench);
}

void Averager::average_bucket(Communicator& ranks, i64 count, PieceList& list,
                              std::vector<Piece>& back, Workbench& bench) {
  Tools& tools = bench.tools();
  const DType dtype = back[0].tensor.dtype;
  const i64 shard = divide_up(count, ranks.size());
  const std::size_t shard_bytes = shard * size_of(dtype);
  void* own = own_.at_least(shard_bytes * ranks.size(), tools).get();
  void* others = others_.at_least(shard_bytes * ranks.size(), tools).get();
  add_pieces(list.pieces, {{.dtype = dtype}, 0, shard * ranks.size() - count, count});
  tools.pack(list, own, nullptr);

  const std::vector<std::size_t> sizes(ranks.size(), shard_bytes);
  all_to_all_on(ranks, {own, sizes, others, sizes, bench.device(), tools.stream()}, tools);
  tools.mean(others, ranks.size(), shard, dtype, at_offset<char>(own, shard_bytes * ranks.rank()),
             list.threads);
  all_gather_on(ranks, {own, shard_bytes, bench.device(), tools.stream()},
                [&]() -> Tools& { return tools; });

  list.pieces = std::exchange(back, {});
  tools.unpack(list, own);
  list.pieces.clear();
}

}  // namespace halfstep
