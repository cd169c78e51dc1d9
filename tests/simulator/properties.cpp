// The calls whose structures have to be laid out as the toolkit's own header has them.
#include <driver_types.h>

#include <cstring>

namespace {

constexpr std::size_t kMemory = std::size_t{16} << 30;

}  // namespace

extern "C" {

int simulator_owner_of(const void* address);

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int /*device*/) {
  *properties = {};
  std::strcpy(properties->name, "Simulated GPU");  // NOLINT(*.strcpy)
  properties->major = 9;
  properties->multiProcessorCount = 2;
  properties->totalGlobalMem = kMemory;
  properties->warpSize = 32;
  properties->maxThreadsPerBlock = 1024;
  properties->maxThreadsPerMultiProcessor = 2048;
  return cudaSuccess;
}

cudaError_t cudaMemGetInfo(std::size_t* free, std::size_t* total) {
  *free = *total = kMemory;
  return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* address) {
  const int owner = simulator_owner_of(address);
  *attributes = {};
  attributes->type = owner >= 0    ? cudaMemoryTypeDevice
                     : owner == -1 ? cudaMemoryTypeHost
                                   : cudaMemoryTypeUnregistered;
  attributes->device = owner >= 0 ? owner : 0;
  return cudaSuccess;
}

}  // extern "C"
