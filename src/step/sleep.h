// Moves the state out of the way between phases of training, and back.
#pragma once

#include "step/device_context.h"

namespace halfstep {

// See Optimizer's methods of these names. Each moves all of the state or, if it throws, none.

void put_to_sleep(Parameters& parameters, DeviceContext& device, const std::string& path,
                  const Allocator& allocator);
void wake_up(Parameters& parameters, DeviceContext& device);

}  // namespace halfstep
