// Averages gradients over data-parallel ranks.
//
// A bucket is cut into one shard for each rank. An all-to-all brings each rank everyone's copy of
// its shard, it sums them in rank order in a wider type, and an all-gather spreads the means. So
// 16-bit gradients travel as 16 bits, cannot overflow, and come out the same on every rank.
#pragma once

#include <halfstep/communicator.h>

#include <optional>
#include <set>
#include <utility>
#include <vector>

#include "backend/buffer.h"
#include "comm/collectives.h"
#include "step/parameters.h"
#include "step/workbench.h"
#include "zero/header.h"
#include "zero/sharing.h"

namespace halfstep {

/// Gradients that stand in for the caller's, for as long as this lives.
class StandIns {
 public:
  explicit StandIns(Parameters& parameters) : parameters_(parameters) {}
  ~StandIns();
  StandIns(const StandIns&) = delete;
  StandIns& operator=(const StandIns&) = delete;

  /// Under ZeRO it takes the place of the mean's shard, which the next meeting sets again.
  void put(std::size_t parameter, Tensor gradient);
  /// Gives these parameters, in ascending order, the caller's gradients back now.
  void restore(std::span<const std::size_t> parameters);
  [[nodiscard]] bool empty() const { return replaced_.empty() && means_.empty(); }

 private:
  struct Replaced {
    std::size_t parameter;
    std::optional<TensorView> callers;
    Tensor ours;
  };

  Parameters& parameters_;
  std::vector<Replaced> replaced_;
  std::vector<std::shared_ptr<void>> means_;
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

  /// Collective over each pool that has a status, whose headers it returns.
  std::vector<Headers> meet(const Parameters& parameters,
                            std::span<const std::optional<Status>> own) const;
  /// Collective over the pool. Averages the gradients at `places` in its list. Averaging twice does
  /// no harm: a mean goes in place only where all ranks can take it, and otherwise into stand-ins.
  /// Those of `resent` have changed on all ranks since the headers.
  void complete(std::size_t pool, const Headers& headers, std::span<const std::size_t> places,
                std::span<const std::size_t> resent, Parameters& parameters, Workbench& bench,
                int threads, StandIns& stand_ins);
  /// The gradient may no longer be the mean that `complete` has put in its place.
  void changed(std::size_t parameter) { averaged_.erase(parameter); }
  void reset() { averaged_.clear(); }

  [[nodiscard]] const std::vector<Pool>& pools() const { return pools_; }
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
  std::set<std::size_t> averaged_;
  Buffer own_;
  Buffer others_;
};

}  // namespace halfstep
