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
constexpr char kAveraged = 0x40;
constexpr char kDTypeBits = 0x0F;

char offer_of(const std::optional<TensorView>& gradient, bool averaged) {
  if (!gradient) return 0;
  return static_cast<char>(kPresent | (may_overlap_itself(*gradient) ? 0 : kWritable) |
                           (averaged ? kAveraged : 0) | static_cast<int>(gradient->dtype));
}

/// What all ranks' offers of one gradient come to.
struct Deal {
  std::optional<DType> dtype;
  bool in_place = true;
};

Deal deal_of(const Headers& offers, std::size_t place, const std::string& name) {
  Deal deal;
  for (std::size_t rank = 0; rank < offers.ranks(); ++rank) {
    const char offer = offers.flags(rank, place);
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

// A gradient may have had two stand-ins, so the last goes first.
StandIns::~StandIns() {
  for (auto last = replaced_.rbegin(); last != replaced_.rend(); ++last) {
    parameters_.swap_gradient(last->parameter, last->callers);
  }
}

void StandIns::restore(std::span<const std::size_t> parameters) {
  const auto is_meant = [&](const Replaced& replaced) {
    return std::ranges::binary_search(parameters, replaced.parameter);
  };
  for (auto last = replaced_.rbegin(); last != replaced_.rend(); ++last) {
    if (is_meant(*last)) parameters_.swap_gradient(last->parameter, last->callers);
  }
  std::erase_if(replaced_, is_meant);
}

void StandIns::put(std::size_t parameter, Tensor gradient) {
  if (const auto shard = parameters_.at(parameter).shard) {
    means_.push_back(gradient.owner);
    return parameters_.set_mean(parameter, shard_operand(gradient.data, gradient.dtype, *shard));
  }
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

std::vector<Headers> Averager::meet(const Parameters& parameters,
                                    std::span<const std::optional<Status>> own) const {
  std::vector<Headers> headers(own.size());
  for (std::size_t p = 0; p < own.size(); ++p) {
    const auto& status = own[p];
    if (!status) continue;
    std::string offers;
    for (const std::size_t index : pools_[p].parameters) {
      offers += status->failed != 0
                    ? '\0'
                    : offer_of(parameters.at(index).gradient, averaged_.contains(index));
    }
    const std::string header = Headers::encode(*status, offers);
    headers[p] = Headers(gather_cut(*pools_[p].ranks, header, header.size()));
  }
  return headers;
}

void Averager::complete(std::size_t pool, const Headers& headers,
                        std::span<const std::size_t> places, std::span<const std::size_t> resent,
                        Parameters& parameters, Workbench& bench, int threads,
                        StandIns& stand_ins) {
  std::vector<std::pair<std::size_t, Deal>> deals;
  for (const std::size_t place : places) {
    const std::size_t index = pools_[pool].parameters[place];
    if (headers.count(place, kAveraged) < headers.ranks() ||
        std::ranges::binary_search(resent, index)) {
      deals.emplace_back(index, deal_of(headers, place, parameters.at(index).name));
    }
  }
  PieceList list{.pieces = {}, .walks = {}, .threads = threads};
  std::array<std::vector<Move>, 4> by_dtype;
  for (const auto& [index, deal] : deals) {
    if (!deal.dtype) continue;
    const DType dtype = *deal.dtype;
    const Entry& entry = parameters.at(index);
    Move move{gradient_of(entry, list.walks), {}, entry.weight.elements()};
    move.from.dtype = dtype;
    if (deal.in_place) {
      averaged_.insert(index);
    } else {
      const auto memory = bench.tools().allocate(move.count * size_of(dtype));
      stand_ins.put(index, tensor_like(entry, dtype, bench.device(), memory, 0));
    }
    move.to = gradient_of(entry, list.walks);
    by_dtype.at(static_cast<std::size_t>(dtype)).push_back(move);
  }
  for (const auto& moves : by_dtype) average_moves(*pools_[pool].ranks, moves, list, bench);
  if (!deals.empty()) bench.tools().finish();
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
