// The two passes around an update that the caller makes.
#pragma once

#include <span>
#include <vector>

#include "backend/tools.h"
#include "step/parameters.h"

namespace halfstep {

/// Unscales, clips and widens the gradients into the state, and takes edited weights into their
/// masters. Returns the parameters that have a gradient.
std::vector<std::size_t> hand_over(const Parameters& parameters,
                                   std::span<const math::GroupDecision> groups, Tools& tools,
                                   int threads);

/// Rounds these parameters' masters into their weights.
void take_back(const Parameters& parameters, std::span<const std::size_t> indices, Tools& tools,
               int threads);

}  // namespace halfstep
