// One optimizer's work queue on a GPU: the caller's device, stream and allocator.
#pragma once

#include <halfstep/options.h>

#include "backend/cuda/runtime.h"
#include "backend/device_ops.h"

namespace halfstep::cuda {

class Queue {
 public:
  /// Call within a DeviceScope, like all other members but `enter`.
  Queue(Device device, Allocator allocator);

  [[nodiscard]] Device device() const { return device_; }
  [[nodiscard]] int multiprocessors() const { return multiprocessors_; }
  void set_stream(void* stream) { stream_ = static_cast<cudaStream_t>(stream); }
  [[nodiscard]] DeviceScope enter() const { return DeviceScope(device_.index); }

  [[nodiscard]] bool capturing() const;
  /// Throws StepError, saying that `what` cannot be captured.
  void refuse_capture(const char* what) const;

  /// The caller's stream, ordered after earlier work, which may have been on another stream.
  cudaStream_t stream();
  /// Call after queuing work.
  void mark();
  /// Waits for the work that was marked.
  void wait_idle() const { marked_.wait_on_host(); }

  /// The memory is not zeroed.
  std::shared_ptr<void> allocate(std::size_t bytes);
  /// Both wait for the copy. An upload during a capture happens now, and is not recorded.
  void upload(void* to, const void* from, std::size_t bytes);
  void download(void* to, const void* from, std::size_t bytes);

 private:
  Device device_;
  Allocator allocator_;
  int multiprocessors_ = 0;
  cudaStream_t stream_ = nullptr;
  Event marked_;
  Stream aside_;
};

/// The device ops of a GPU, on a Queue of their own.
std::unique_ptr<DeviceOps> make_gpu_ops(Device device, const Allocator& allocator);

}  // namespace halfstep::cuda
