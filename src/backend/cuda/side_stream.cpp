#include "backend/side_stream.h"

#include "backend/cuda/cuda_backend.h"
#include "backend/cuda/queue.h"

namespace halfstep::cuda {
namespace {

class GpuSideStream final : public SideStream {
 public:
  /// Call within a DeviceScope.
  GpuSideStream(Device device, const Allocator& allocator)
      : SideStream(make_gpu_ops(device, for_side_stream(this, allocator))), caller_(device, {}) {
    ops().set_stream(stream_.get());
  }

  void set_callers_stream(void* stream) override {
    caller_.set_stream(stream);
    callers_stream_ = static_cast<cudaStream_t>(stream);
  }

  void follow_caller() override {
    const auto scope = caller_.enter();
    caller_.refuse_capture("Work that waits for the host, such as averaging gradients,");
    followed_.record(callers_stream_);
    followed_.wait_on(stream_.get());
  }

  Marker mark() override {
    const auto scope = caller_.enter();
    auto event = std::make_shared<Event>();
    event->record(stream_.get());
    return event;
  }

  void make_caller_wait(const Marker& marker) override {
    const auto scope = caller_.enter();
    // A graph cannot depend on work outside it. Its order is that of the replays.
    if (!marker || caller_.capturing()) return;
    static_cast<const Event*>(marker.get())->wait_on(callers_stream_);
  }

 private:
  /// A caching allocator hands out blocks that work queued on the caller's stream may still use.
  static Allocator for_side_stream(GpuSideStream* side, const Allocator& allocator) {
    if (!allocator) return {};
    return [side, allocator](std::size_t bytes, Device device) {
      auto memory = allocator(bytes, device);
      side->follow_caller();
      return memory;
    };
  }

  Queue caller_;
  cudaStream_t callers_stream_ = nullptr;
  Stream stream_;
  Event followed_;
};

}  // namespace

std::unique_ptr<SideStream> make_side_stream(Device device, const Allocator& allocator) {
  const DeviceScope scope(device.index);
  return std::make_unique<GpuSideStream>(device, allocator);
}

}  // namespace halfstep::cuda
