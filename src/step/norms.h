// Gradient norms of the unsplit model outside a step. Both are collective.
#pragma once

#include <optional>
#include <vector>

#include "step/team.h"

namespace halfstep {

/// Of each parameter; empty where no rank has a gradient. Instances of a name count together.
std::vector<std::optional<double>> norm_of_each(const Team& team, const Parameters& parameters,
                                                Workbench& bench, double norm_type, int threads);

/// Throws ArgumentError unless all ranks give the same `norm_type` and `max_norm`.
double norm_of_all(const Team& team, const Parameters& parameters, Workbench& bench,
                   double norm_type, double max_norm, int threads);

/// Throws StepError for a gradient whose elements share memory.
void check_writable(const Parameters& parameters);
/// Local, and in place.
void scale_gradients(const Parameters& parameters, Workbench& bench, double factor, int threads);

}  // namespace halfstep
