// The step for weights on a GPU and state on the host.
#pragma once

#include <memory>

#include "backend/backend.h"

namespace halfstep::cuda {

/// Small enough for the pipeline to fill quickly, and large enough for the bus to be at full speed.
inline constexpr std::size_t kOffloadBatchBytes = std::size_t{8} << 20;

std::unique_ptr<Backend> make_offload_backend(Device device, const Allocator& allocator,
                                              std::size_t batch_bytes = kOffloadBatchBytes);

}  // namespace halfstep::cuda
