// Asks for a survey of the gradients now and then, to know their usual sizes and to see underflow.
#pragma once

#include <string>
#include <vector>

#include "backend/backend.h"
#include "step/parallel_context.h"

namespace halfstep {

class GradientMonitor {
 public:
  /// Call it once a step.
  bool wants_stats(const Parameters& parameters, const Options& options, bool scaled);
  /// The parameters have new numbers or parts.
  void forget();

  struct Findings {
    std::vector<Growth> parts;  ///< On a spike, what this rank counts.
    std::string warning;
  };
  Findings read(const StepRecord& record, const Parameters& parameters,
                const ParallelContext& parallel);

 private:
  i64 calls_ = 0;
  bool has_stats_ = false;     // In a step that was taken.
  std::vector<double> usual_;  // The norms in the last such survey. Negative without a gradient.
  double warned_at_ = math::kInfinity;  // The loss scale.
};

/// Of the weights that have a gradient, those with a NaN or inf. It waits for a GPU.
std::vector<NonFinite> find_bad_weights(const Parameters& parameters, DeviceContext& device,
                                        int rank);

}  // namespace halfstep
