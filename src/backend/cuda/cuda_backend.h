// The entry points of the CUDA back end. A build without it links absent.cpp instead.
#pragma once

#include <memory>

#include "backend/backend.h"
#include "backend/device_ops.h"
#include "backend/pinned_buffer.h"
#include "backend/side_stream.h"

namespace halfstep::cuda {

/// The end of each error that a new build would cure.
inline constexpr const char* kHowToRebuild =
    "pip install --force-reinstall --no-deps --no-cache-dir -Ccmake.define.HALFSTEP_CUDA=ON . "
    "(with CMake alone, -DHALFSTEP_CUDA=ON in a new build folder).";

bool built();
/// Whether there is a driver and a GPU too.
bool available();

/// The first call for a device runs the self-test there, and throws Error if that fails.
std::unique_ptr<Backend> make_backend(Device device, const Allocator& allocator);
std::unique_ptr<DeviceOps> make_device_ops(Device device, const Allocator& allocator);
std::unique_ptr<SideStream> make_side_stream(Device device, const Allocator& allocator);
std::unique_ptr<PinnedBuffer> make_pinned_buffer(Device device, std::size_t bytes);
std::unique_ptr<DeviceClock> make_clock(Device device);

}  // namespace halfstep::cuda
