#pragma once

#include "backend/tools.h"

namespace halfstep::cuda {

std::unique_ptr<Tools> make_gpu_tools(Device device, const Allocator& allocator);

}  // namespace halfstep::cuda
