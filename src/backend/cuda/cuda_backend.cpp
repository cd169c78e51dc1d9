#include "backend/cuda/cuda_backend.h"

#include <cstdlib>
#include <mutex>
#include <set>
#include <string_view>

#include "backend/cuda/gpu_backend.h"
#include "backend/cuda/queue.h"
#include "core/text.h"

namespace halfstep::cuda {
namespace {

cudaError_t count_devices(int& count) {
  const cudaError_t status = cudaGetDeviceCount(&count);
  if (status != cudaSuccess) {
    count = 0;
    forget_error();
  }
  return status;
}

void test_once(Device device) {
  const char* wanted = std::getenv("HALFSTEP_SELF_TEST");
  if (wanted != nullptr && std::string_view(wanted) == "0") return;
  static std::mutex mutex;
  static std::set<int> passed;
  const std::scoped_lock lock(mutex);
  if (passed.contains(device.index)) return;
  self_test(device);
  passed.insert(device.index);
}

void check_device(Device device) {
  int count = 0;
  const cudaError_t status = count_devices(count);
  require(status == cudaSuccess, "The parameters are on ", device,
          ", but CUDA does not start: ", cudaGetErrorString(status),
          ". halfstep was built with CUDA ", CUDART_VERSION / 1000,
          ", and needs a driver for that or later.");
  require(device.index >= 0 && device.index < count, "The parameters are on ", device, ", but ",
          count, " GPUs are visible.");
  test_once(device);
}

}  // namespace

bool built() { return true; }

bool available() {
  int count = 0;
  count_devices(count);
  return count > 0;
}

std::unique_ptr<Backend> make_backend(Device device, const Allocator& allocator) {
  check_device(device);
  const DeviceScope scope(device.index);
  return std::make_unique<GpuBackend>(device, allocator);
}

std::unique_ptr<DeviceOps> make_device_ops(Device device, const Allocator& allocator) {
  check_device(device);
  return make_gpu_ops(device, allocator);
}

}  // namespace halfstep::cuda
