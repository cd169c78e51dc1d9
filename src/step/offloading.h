// Connects the parameters to an OffloadBackend's gradients and file.
#pragma once

#include "step/device_context.h"

namespace halfstep {

// See Optimizer's methods of these names.

Tensor offload_gradient(Parameters& parameters, DeviceContext& device, std::size_t index,
                        const Tensor& gradient, const std::optional<TensorView>& sum, int threads);
void reserve_state(const Parameters& parameters, DeviceContext& device, bool with_averages);

}  // namespace halfstep
