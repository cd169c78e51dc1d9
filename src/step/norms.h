// Gradient norms of the unsplit model outside a step, and their comparison. All are collective.
#pragma once

#include <optional>
#include <vector>

#include "step/parallel_context.h"

namespace halfstep {

/// Each parameter's gradient norm; empty where no rank has one. Instances of a name count together.
std::vector<std::optional<double>> norm_of_each(const ParallelContext& parallel,
                                                const SyncScope& scope, double norm_type,
                                                double factor);

/// The global gradient norm. Throws ArgumentError unless all ranks give the same `norm_type` and
/// `max_norm`. `known` has the norms of gradients that the parameters' entries lack.
double norm_of_all(const ParallelContext& parallel, const SyncScope& scope, double norm_type,
                   double max_norm, std::span<const std::optional<double>> known);

/// Throws StepError for a gradient whose elements share memory.
void check_writable(Entries entries);
/// Multiplies the gradients by `factor` in place. Not collective.
void scale_gradients(Entries entries, DeviceContext& device, double factor, int threads);

/// Checks that the first gradients agree with what the placements say of replicas and experts.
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
