// Notices float16 gradients that are too small for the loss scale.
#pragma once

#include <span>
#include <string>

#include "layout/entry.h"
#include "math/tensor_stats.h"

namespace halfstep::monitor {

/// Whether the gradient may have passed through float16. Under autocast only a loss scale tells.
bool may_underflow(const Entry& entry, bool scaled);

/// An underflow warning, or else an empty string.
std::string find_underflow(std::span<const Entry> entries,
                           std::span<const math::TensorStats> tensor_stats, double loss_scale);

}  // namespace halfstep::monitor
