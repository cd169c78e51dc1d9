// The step on the host. Each phase has finished when its call returns.
#pragma once

#include <memory>

#include "backend/backend.h"
#include "backend/cpu/kernels.h"
#include "backend/tools.h"

namespace halfstep::cpu {

std::unique_ptr<Backend> make_backend(const Kernels& kernels);
std::unique_ptr<Tools> make_tools(const Kernels& kernels);

}  // namespace halfstep::cpu
