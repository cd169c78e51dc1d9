// What the host finds out about the means while it sums them: their totals for the norm, and which
// ranks sent NaNs or infinities. The step then needs no pass of its own over the means, and a
// sender none over its gradients.
#pragma once

#include <map>
#include <vector>

#include "backend/device_ops.h"
#include "zero/buckets.h"

namespace halfstep::zero {

class MeanMeasures {
 public:
  explicit MeanMeasures(const ShardPlan& shard_plan)
      : shard_plan_(shard_plan), measures_(shard_plan.members.size()) {}

  /// Takes in a chunk of this rank's shard that was just summed. A shard's chunks come in order.
  /// `by_position` has the faults in each sender's part of the chunk, or is empty.
  void add(std::size_t parameter, const TensorChunk& chunk, const math::Totals& totals,
           std::span<const math::Faults> by_position);
  /// Call when a mean changes in any other way than by a sum.
  void forget_totals(std::size_t parameter) { measures_[parameter].elements = 0; }
  /// Call when a mean is dropped.
  void forget(std::size_t parameter) { measures_[parameter] = {}; }

  /// The totals of this rank's shard, or null if it must be measured.
  [[nodiscard]] const math::Totals* totals(std::size_t parameter) const;
  /// Collective over the shard group. Tells each sender of its faults, and adds this rank's own to
  /// `sent`, which has an entry for each parameter.
  void return_faults(const ShardGroup& shard_group, std::span<math::Faults> sent) const;

 private:
  struct Measure {
    math::Totals totals{};
    i64 elements = 0;                      // How many of the shard's elements `totals` covers.
    std::map<int, math::Faults> faults{};  // By the sender's position.
  };

  const ShardPlan& shard_plan_;
  std::vector<Measure> measures_;
};

}  // namespace halfstep::zero
