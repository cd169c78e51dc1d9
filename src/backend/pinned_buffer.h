// Pinned host memory with a stream of its own, through which ranges of GPU tensors come and go.
#pragma once

#include <memory>
#include <span>

#include "backend/device_ops.h"

namespace halfstep {

/// Elements of a GPU tensor, and their place in a buffer, in bytes.
struct Transfer {
  Operand tensor;
  Range range;
  std::size_t offset;
};

/// Copies are only queued, and run in order. One thread at a time may use a buffer.
class PinnedBuffer {
 public:
  virtual ~PinnedBuffer() = default;

  [[nodiscard]] virtual void* data() const = 0;
  /// Orders later copies after a point in another stream's work.
  virtual void wait_on(const Marker& marker) = 0;
  virtual void download(const Transfer& transfer, std::span<const StridedLayout> layouts) = 0;
  virtual void upload(const Transfer& transfer, std::span<const StridedLayout> layouts) = 0;
  /// Waits for all copies. So does the destructor.
  virtual void wait_on_host() = 0;
};

/// `make_backend` must have accepted the GPU.
std::unique_ptr<PinnedBuffer> make_pinned_buffer(Device device, std::size_t bytes);

}  // namespace halfstep
