// Checks the kernels on this GPU against the CPU back end.
#pragma once

#include <halfstep/tensor.h>

namespace halfstep::cuda {

/// Takes a few small steps on both, and throws Error unless every bit agrees.
void self_test(Device device);

}  // namespace halfstep::cuda
