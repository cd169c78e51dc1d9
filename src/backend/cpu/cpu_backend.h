// The step on the host. Each phase has finished when its call returns.
#pragma once

#include <memory>

#include "backend/backend.h"
#include "backend/cpu/kernels.h"
#include "backend/device_ops.h"

namespace halfstep::cpu {

std::unique_ptr<Backend> make_backend(const Kernels& kernels);
std::unique_ptr<DeviceOps> make_device_ops(const Kernels& kernels);

}  // namespace halfstep::cpu
