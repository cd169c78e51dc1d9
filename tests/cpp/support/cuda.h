// What tests need of the CUDA runtime, real or emulated.
#pragma once

#include <cuda_runtime.h>

#include <functional>
#include <memory>

#include "support/target.h"

namespace halfstep::test {

/// Throws unless the call succeeded.
void must(cudaError_t result);
int cuda_devices();

/// Of the current device. Each call, and the release of memory, first waits for all its work.
extern const Memory kDeviceMemory;

Target cuda_target(bool offload, int device = 0);

using Stream = std::shared_ptr<CUstream_st>;
using Event = std::shared_ptr<CUevent_st>;
using Graph = std::shared_ptr<CUgraphExec_st>;

/// It does not take turns with the default stream.
Stream make_stream();
Event make_event();
/// In the strictest mode, which is also torch's.
Graph capture(cudaStream_t stream, const std::function<void()>& body);

}  // namespace halfstep::test
