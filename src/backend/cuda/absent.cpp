#include "backend/cuda/cuda_backend.h"
#include "core/text.h"

namespace halfstep::cuda {
namespace {

[[noreturn]] void refuse(Device device) {
  throw ArgumentError(
      cat("The parameters are on ", device, ", but this halfstep was built without CUDA, ",
          "which is the default where the build finds no GPU or no nvcc. Put nvcc 12 or later on ",
          "PATH, and build it again from its source: ", kHowToRebuild));
}

}  // namespace

bool built() { return false; }
bool available() { return false; }

std::unique_ptr<Backend> make_backend(Device device, const Allocator& /*allocator*/) {
  refuse(device);
}
std::unique_ptr<DeviceOps> make_device_ops(Device device, const Allocator& /*allocator*/) {
  refuse(device);
}
std::unique_ptr<SideStream> make_side_stream(Device device, const Allocator& /*allocator*/) {
  refuse(device);
}
std::unique_ptr<PinnedBuffer> make_pinned_buffer(Device device, std::size_t /*bytes*/) {
  refuse(device);
}
std::unique_ptr<DeviceClock> make_clock(Device device) { refuse(device); }

}  // namespace halfstep::cuda
