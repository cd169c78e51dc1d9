// Checks that the first gradients agree with what the placements say of replicas and experts.
#pragma once

#include "step/parallel_context.h"

namespace halfstep {

class ReplicaValidator {
 public:
  /// Collective, until it has seen gradients that are finite and not all zero. Throws StepError on
  /// all ranks if supposed replicas have different gradients.
  void validate(const ParallelContext& parallel, const SyncScope& scope, double factor,
                bool failed);

 private:
  bool done_ = false;
};

}  // namespace halfstep
