// Device operations that run beside the caller's stream, so that it need not wait for them.
#pragma once

#include <memory>

#include "backend/device_ops.h"

namespace halfstep {

/// The base class is the host's, where every operation has ended when it returns.
class SideStream {
 public:
  explicit SideStream(std::unique_ptr<DeviceOps> ops) : ops_(std::move(ops)) {}
  virtual ~SideStream() = default;
  SideStream(const SideStream&) = delete;
  SideStream& operator=(const SideStream&) = delete;

  /// Call `ops().finish()` before freeing memory that they have used.
  [[nodiscard]] DeviceOps& ops() const { return *ops_; }

  virtual void set_callers_stream(void* /*stream*/) {}
  /// Orders later operations after the work now on the caller's stream. Throws StepError if that
  /// stream is being captured.
  virtual void follow_caller() {}
  /// The end of the operations so far.
  virtual Marker mark() { return nullptr; }
  /// Orders later work on the caller's stream after the marker. The host does not wait.
  virtual void make_caller_wait(const Marker& /*marker*/) {}

 private:
  std::unique_ptr<DeviceOps> ops_;
};

/// `make_backend` must have accepted the device.
std::unique_ptr<SideStream> make_side_stream(Device device, const Allocator& allocator);

}  // namespace halfstep
