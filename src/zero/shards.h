// ZeRO as the step sees it: who has what, gradients on their way in, and weights on their way out.
#pragma once

#include "zero/gatherer.h"
#include "zero/rounds.h"

namespace halfstep::zero {

class Shards {
 public:
  /// `sharing` must have a circle.
  Shards(Sharing given, Entries entries, const Allocator& allocator, void* stream);
  ~Shards();
  Shards(const Shards&) = delete;
  Shards& operator=(const Shards&) = delete;

  [[nodiscard]] Tools& tools() { return *tools_; }
  [[nodiscard]] const Sharing& sharing() const { return sharing_; }
  [[nodiscard]] Rounds& rounds() { return rounds_; }
  [[nodiscard]] Gatherer& gatherer() { return gatherer_; }

  // These are collective over the circles that they concern.

  /// Fills `whole`, which has no gaps and lies in the state's order, from all ranks' shards.
  /// Each element stands for `per` of the parameter's.
  void gather(std::size_t parameter, const TensorView& shard, const Tensor& whole, i64 per);
  /// Whether `holds` on all ranks. Throws ArgumentError unless all name the same parameter.
  bool on_all_ranks(std::size_t parameter, bool holds);
  /// Turns the norms of this rank's shards of a circle's parameters into those of the wholes.
  void join_norms(std::size_t circle, std::span<double> norms, double norm_type);

 private:
  Sharing sharing_;
  Device device_;
  std::unique_ptr<Tools> tools_;
  Rounds rounds_;
  Gatherer gatherer_;
};

}  // namespace halfstep::zero
