#include <vector>

#include "backend/cuda/cuda_backend.h"
#include "backend/cuda/runtime.h"

namespace halfstep::cuda {
namespace {

class EventClock final : public DeviceClock {
 public:
  explicit EventClock(int device) : device_(device) {
    const DeviceScope scope(device_);  // Refuses a device that is not there.
  }

  bool mark(std::size_t slot, void* stream) override {
    const DeviceScope scope(device_);
    cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
    HALFSTEP_CUDA(cudaStreamIsCapturing(static_cast<cudaStream_t>(stream), &status));
    if (status != cudaStreamCaptureStatusNone) return false;
    while (events_.size() <= slot) events_.emplace_back(Event::kTiming);
    events_[slot].record(static_cast<cudaStream_t>(stream));
    return true;
  }

  double seconds_between(std::size_t earlier, std::size_t later) override {
    const DeviceScope scope(device_);
    events_[earlier].wait_on_host();
    events_[later].wait_on_host();
    return events_[later].seconds_since(events_[earlier]);
  }

 private:
  int device_;
  std::vector<Event> events_;
};

}  // namespace

std::unique_ptr<DeviceClock> make_clock(Device device) {
  return std::make_unique<EventClock>(device.index);
}

}  // namespace halfstep::cuda
