// The step for weights on a GPU and state on the host.
#pragma once

#include <memory>

#include "backend/backend.h"

namespace halfstep::cuda {

/// The batch size: small enough to fill the pipeline quickly, large enough to saturate the bus.
inline constexpr std::size_t kOffloadBatchBytes = std::size_t{8} << 20;

std::unique_ptr<Backend> make_offload_backend(Device device, const Allocator& allocator,
                                              std::size_t batch_bytes = kOffloadBatchBytes);

}  // namespace halfstep::cuda
