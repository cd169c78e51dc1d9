#include "backend/cuda/runtime.h"

#include <string_view>
#include <tuple>

#include "backend/cuda/cuda_backend.h"
#include "core/portable.h"
#include "core/text.h"

namespace halfstep::cuda {
namespace {

constexpr int kOldestArchitecture = 75;

/// Owns `handle`. Releasing cannot report an error; at exit the runtime may even be gone.
template <class Release>
std::shared_ptr<void> owned(void* handle, int device, const Release& release) {
  return {handle, [device, release](void* p) {
            try {
              const DeviceScope scope(device);
              if (release(p) != cudaSuccess) forget_error();
            } catch (const Error&) {
              if (release(p) != cudaSuccess) forget_error();
            }
          }};
}

int current_device() {
  int device = 0;
  HALFSTEP_CUDA(cudaGetDevice(&device));
  return device;
}

/// Says that the build has no code for the current device, and how to get some.
std::string missing_code() {
  const int device = current_device();
  int major = 0;
  int minor = 0;
  HALFSTEP_CUDA(cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, device));
  HALFSTEP_CUDA(cudaDeviceGetAttribute(&minor, cudaDevAttrComputeCapabilityMinor, device));
  const int architecture = 10 * major + minor;
  return cat(
      "halfstep has no kernels for cuda:", device, ", of compute capability ", major, ".", minor,
      ": it was built for the architectures " HALFSTEP_CUDA_ARCHITECTURES ". ",
      architecture < kOldestArchitecture
          ? "It needs a card of compute capability 7.5 or later."
          : cat("Build it again from its source: CUDAARCHS=", architecture, " ", kHowToRebuild));
}

}  // namespace

void forget_error() { std::ignore = cudaGetLastError(); }

void check(cudaError_t status, const char* call) {
  if (status == cudaSuccess) return;
  forget_error();
  if (status == cudaErrorNoKernelImageForDevice) throw Error(missing_code());
  const std::string_view text(call);
  throw Error(cat("CUDA failed in ", text.substr(0, text.find('(')), " with ",
                  cudaGetErrorName(status), ": ", cudaGetErrorString(status), "."));
}

DeviceScope::DeviceScope(int device) : device_(device), callers_device_(current_device()) {
  HALFSTEP_CUDA(cudaThreadExchangeStreamCaptureMode(&mode_));
  // Set the device even if it is current: that binds the context to a thread that is new to CUDA.
  if (const cudaError_t status = cudaSetDevice(device_); status != cudaSuccess) {
    restore();
    check(status, "cudaSetDevice");
  }
}

DeviceScope::~DeviceScope() { restore(); }

void DeviceScope::restore() {
  if (callers_device_ != device_ && cudaSetDevice(callers_device_) != cudaSuccess) forget_error();
  if (cudaThreadExchangeStreamCaptureMode(&mode_) != cudaSuccess) forget_error();
}

Event::Event(Use use) {
  const int device = current_device();
  cudaEvent_t event = nullptr;
  HALFSTEP_CUDA(
      cudaEventCreateWithFlags(&event, use == kTiming ? cudaEventDefault : cudaEventDisableTiming));
  event_ =
      owned(event, device, [](void* p) { return cudaEventDestroy(static_cast<cudaEvent_t>(p)); });
}

void Event::record(cudaStream_t stream) { HALFSTEP_CUDA(cudaEventRecord(get(), stream)); }

void Event::wait_on(cudaStream_t stream) const {
  HALFSTEP_CUDA(cudaStreamWaitEvent(stream, get(), 0));
}

void Event::wait_on_host() const { HALFSTEP_CUDA(cudaEventSynchronize(get())); }

double Event::seconds_since(const Event& earlier) const {
  float milliseconds = 0;
  HALFSTEP_CUDA(cudaEventElapsedTime(&milliseconds, earlier.get(), get()));
  return milliseconds * 1e-3;
}

Stream::Stream() {
  const int device = current_device();
  cudaStream_t stream = nullptr;
  HALFSTEP_CUDA(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  stream_ = owned(stream, device,
                  [](void* p) { return cudaStreamDestroy(static_cast<cudaStream_t>(p)); });
}

std::shared_ptr<void> allocate_device(std::size_t bytes) {
  const int device = current_device();
  void* memory = nullptr;
  HALFSTEP_CUDA(cudaMalloc(&memory, larger<std::size_t>(bytes, 1)));
  return owned(memory, device, [](void* p) { return cudaFree(p); });
}

std::shared_ptr<void> allocate_pinned(std::size_t bytes) {
  const int device = current_device();
  void* memory = nullptr;
  HALFSTEP_CUDA(cudaHostAlloc(&memory, larger<std::size_t>(bytes, 1), cudaHostAllocPortable));
  return owned(memory, device, [](void* p) { return cudaFreeHost(p); });
}

std::shared_ptr<void> pin(const std::shared_ptr<void>& memory, std::size_t bytes) {
  const int device = current_device();
  HALFSTEP_CUDA(
      cudaHostRegister(memory.get(), bytes, cudaHostRegisterPortable | cudaHostRegisterMapped));
  return owned(memory.get(), device, [memory](void* p) { return cudaHostUnregister(p); });
}

}  // namespace halfstep::cuda
