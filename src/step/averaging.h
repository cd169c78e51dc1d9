// Averages gradients over data-parallel ranks.
//
// A bucket is cut into one shard for each rank. An all-to-all brings each rank everyone's copy of
// its shard, it sums them in rank order in a wider type, and an all-gather spreads the means. So
// 16-bit gradients travel as 16 bits, cannot overflow, and come out the same on every rank.
#pragma once

#include <halfstep/communicator.h>

#include <optional>
#include <utility>
#include <vector>

#include "backend/buffer.h"
#include "comm/collectives.h"
#include "step/parameters.h"
#include "step/workbench.h"
#include "zero/sharing.h"

namespace halfstep {

/// Gradients that stand in for the caller's, for as long as this lives.
class StandIns {
 public:
  explicit StandIns(Parameters& parameters) : parameters_(parameters) {}
  ~StandIns();
  StandIns(const StandIns&) = delete;
  StandIns& operator=(const StandIns&) = delete;

  void put(std::size_t parameter, Tensor gradient);
  [[nodiscard]] bool empty() const { return replaced_.empty(); }

 private:
  struct Replaced {
    std::size_t parameter;
    std::optional<TensorView> callers;
    Tensor ours;
  };

  Parameters& parameters_;
  std::vector<Replaced> replaced_;
};

class Averager {
 public:
  static constexpr i64 kBucketBytes = i64{16} << 20;

  Averager() = default;
  Averager(const Parallel& parallel, const Parameters& parameters,
           std::span<const Placement> placements);

  /// Collective over the data groups. Throws if the ranks of one hold different parameters.
  void check(const Parameters& parameters, std::span<const Placement> placements,
             std::string_view advice) const;

  /// Collective over the data groups. Averaging twice does no harm: a mean goes in place only
  /// where all ranks can take it, and otherwise into stand-ins. A rank with a `failure` only lets
  /// the others know; one that finds a failure sets it.
  void average(Parameters& parameters, Workbench& bench, int threads, StandIns& stand_ins,
               std::optional<Failure>& failure);

  /// Hands the work over to ZeRO.
  std::vector<Pool> take_pools() { return std::exchange(pools_, {}); }
  [[nodiscard]] bool active() const { return !pools_.empty(); }
  [[nodiscard]] std::size_t bytes() const { return own_.bytes() + others_.bytes(); }

 private:
  struct Move {
    Operand from;
    Operand to;
    i64 count;
  };

  void average_moves(Communicator& ranks, std::span<const Move> moves, PieceList& list,
                     Workbench& bench);
  void average_bucket(Communicator& ranks, i64 count, PieceList& list, std::vector<Piece>& back,
                      Workbench& bench);

  std::vector<Pool> pools_;
  Buffer own_;
  Buffer others_;
};

}  // namespace halfstep
