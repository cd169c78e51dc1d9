#include "backend/backend.h"

#include <halfstep/backends.h>

#include "backend/cpu/cpu_backend.h"
#include "backend/cuda/cuda_backend.h"

namespace halfstep {

std::unique_ptr<Backend> make_backend(Device device, const Allocator& allocator) {
  if (device.type == DeviceType::cuda) return cuda::make_backend(device, allocator);
  return cpu::make_backend(cpu::chosen_kernels());
}

std::unique_ptr<DeviceOps> make_device_ops(Device device, const Allocator& allocator) {
  if (device.type == DeviceType::cuda) return cuda::make_device_ops(device, allocator);
  return cpu::make_device_ops(cpu::chosen_kernels());
}

std::unique_ptr<SideStream> make_side_stream(Device device, const Allocator& allocator) {
  if (device.type == DeviceType::cuda) return cuda::make_side_stream(device, allocator);
  return std::make_unique<SideStream>(make_device_ops(device, allocator));
}

std::unique_ptr<PinnedBuffer> make_pinned_buffer(Device device, std::size_t bytes) {
  return cuda::make_pinned_buffer(device, bytes);
}

Backends backends() {
  Backends found;
  found.cpu = cpu::chosen_kernels().name;
  for (const auto* kernels : cpu::available_kernels()) {
    found.cpu_available.emplace_back(kernels->name);
  }
  found.cuda = cuda::available();
  found.cuda_built = cuda::built();
#ifdef HALFSTEP_WITH_MPI
  found.mpi = true;
#endif
#ifdef HALFSTEP_WITH_NCCL
  found.nccl = true;
#endif
  return found;
}

std::string version() { return HALFSTEP_VERSION; }

}  // namespace halfstep
