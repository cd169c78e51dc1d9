// Updates the groups once a step is decided. Groups with a fused rule take one back-end pass, and
// Muon's take two. The others are handed to the caller in float32, and rounded into the weights
// afterwards.
#pragma once

#include <vector>

#include "step/matrix_update.h"

namespace halfstep {

class Update {
 public:
  Update(const Options& options, Parameters& parameters, const ParallelContext& parallel,
         DeviceContext& device)
      : options_(options),
        parameters_(parameters),
        parallel_(parallel),
        device_(device),
        matrices_(options, parameters, parallel, device) {}

  [[nodiscard]] MatrixUpdate& matrices() { return matrices_; }

  /// Before the decision. Allocates the gradients that are handed over, which last for one step.
  void prepare();
  /// Returns the verdict, or `update` if the host need not wait for the GPU's verdict. Under ZeRO
  /// the host leaves the weights to `gather`, which must follow.
  math::Verdict run(const Work& work);
  /// Collective under ZeRO. Sends the new weights to the other ranks, unless the caller has its
  /// part of the update still to do.
  void gather(const Work& work);

  /// The parameters that are left for the caller to update.
  [[nodiscard]] const std::vector<std::size_t>& pending() const { return pending_; }
  /// Rounds the pending parameters' masters into their weights, and starts the all-gather.
  void finish(int threads);
  /// Throws StepError while `finish` is due.
  void check_finished() const;

 private:
  /// Updates each bucket of weights just before it leaves, while the earlier ones travel.
  void update_and_gather(const Work& work);
  /// Unscales, clips and widens gradients into the state, and copies edited weights to masters.
  void hand_over(std::span<const math::GroupDecision> groups, int threads);
  void free_gradients();
  void average(Indices indices);
  /// Moves on the settings that count steps.
  void progress();
  void copy_masters(Indices indices, math::Copy how, int threads);

  const Options& options_;
  Parameters& parameters_;
  const ParallelContext& parallel_;
  DeviceContext& device_;
  MatrixUpdate matrices_;
  std::vector<std::size_t> pending_;
  std::vector<std::size_t> to_gather_;
  std::vector<std::size_t> with_gradients_;
  bool weights_are_due_ = false;
};

}  // namespace halfstep
