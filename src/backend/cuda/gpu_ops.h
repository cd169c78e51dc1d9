#pragma once

#include "backend/device_ops.h"

namespace halfstep::cuda {

std::unique_ptr<DeviceOps> make_gpu_ops(Device device, const Allocator& allocator);

}  // namespace halfstep::cuda
