// Samples tensor stats periodically, to learn the gradients' usual norms and to detect underflow.
#pragma once

#include <string>
#include <vector>

#include "backend/backend.h"
#include "step/parallel_context.h"

namespace halfstep {

class GradientMonitor {
 public:
  /// Whether this step should compute tensor stats. Call once per step.
  bool wants_stats(const Parameters& parameters, const Options& options, bool scaled);
  /// Drops the history, after parameter indices or shards change.
  void forget();

  struct Findings {
    std::vector<Growth> parts;  ///< On a spike, the norms that this rank counts.
    std::string warning;
  };
  Findings read(const StepRecord& record, const Parameters& parameters,
                const ParallelContext& parallel);

 private:
  i64 calls_ = 0;
  bool has_stats_ = false;     // A step that was not skipped has computed stats.
  std::vector<double> usual_;  // The gradient norms in that step. Negative without a gradient.
  double warned_at_ = math::kInfinity;  // The loss scale at the last underflow warning.
};

/// Finds the weights that have a gradient and contain a NaN or inf. Waits for the GPU.
std::vector<NonFinite> find_bad_weights(const Parameters& parameters, DeviceContext& device,
                                        int rank);

}  // namespace halfstep
