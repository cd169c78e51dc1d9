// The CUDA runtime with every call checked and every resource owned.
#pragma once

#include <cuda_runtime.h>
#include <halfstep/error.h>

#include <cstddef>
#include <memory>

namespace halfstep::cuda {

/// Throws Error, naming the call, unless `status` is success.
void check(cudaError_t status, const char* call);
#define HALFSTEP_CUDA(call) ::halfstep::cuda::check((call), #call)

/// Clears the runtime's last error, so that the caller's own checks do not find it.
void forget_error();

/// Makes a device current for its lifetime. It also lets this thread allocate and wait while some
/// stream is being captured, which is otherwise an error that ruins the capture.
class DeviceScope {
 public:
  explicit DeviceScope(int device);
  ~DeviceScope();
  DeviceScope(const DeviceScope&) = delete;
  DeviceScope& operator=(const DeviceScope&) = delete;

 private:
  void restore();

  int device_;
  int callers_device_ = 0;
  cudaStreamCaptureMode mode_ = cudaStreamCaptureModeRelaxed;
};

// Everything below is made and used within a DeviceScope, and may be destroyed anywhere.

class Event {
 public:
  enum Use { kOrdering, kTiming };
  explicit Event(Use use = kOrdering);

  void record(cudaStream_t stream);
  /// Later work on `stream` waits for the last `record`, if there was one.
  void wait_on(cudaStream_t stream) const;
  void wait_on_host() const;
  /// Both events must have completed.
  [[nodiscard]] double seconds_since(const Event& earlier) const;

 private:
  [[nodiscard]] cudaEvent_t get() const { return static_cast<cudaEvent_t>(event_.get()); }

  std::shared_ptr<void> event_;
};

/// A stream that never waits for the default stream.
class Stream {
 public:
  Stream();
  [[nodiscard]] cudaStream_t get() const { return static_cast<cudaStream_t>(stream_.get()); }

 private:
  std::shared_ptr<void> stream_;
};

std::shared_ptr<void> allocate_device(std::size_t bytes);
std::shared_ptr<void> allocate_pinned(std::size_t bytes);
/// Pins `memory` and maps it into the GPU, for as long as the result lives.
std::shared_ptr<void> pin(const std::shared_ptr<void>& memory, std::size_t bytes);

}  // namespace halfstep::cuda
