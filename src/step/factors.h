// Numbers that the caller has multiplied gradients by, and that no memory has been written for yet.
#pragma once

#include <vector>

#include "step/averaging.h"

namespace halfstep {

/// What a step is to multiply all gradients by.
struct CommonFactor {
  double value = 1;
  bool not_a_number = false;  ///< Some gradient was multiplied by NaN, so the step is skipped.
};

/// The gradient times `factor`, in float32 or wider. Under ZeRO, the flat shard of the mean.
Tensor wide_copy_of_gradient(const Entry& entry, double factor, Workbench& bench, int threads);

/// Picks the factor of the most elements. Gradients with another one get a float32 stand-in.
CommonFactor unify_factors(std::span<const double> factors, Parameters& parameters,
                           StandIns& stand_ins, Workbench& bench, int threads);

}  // namespace halfstep
