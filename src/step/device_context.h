// The back end, device ops and stream of the parameters' device. Each is made on first use.
#pragma once

#include <memory>
#include <vector>

#include "backend/backend.h"
#include "backend/device_ops.h"
#include "offload/offload_backend.h"
#include "step/parameters.h"

namespace halfstep {

class DeviceContext {
 public:
  DeviceContext(Device device, Allocator allocator, std::optional<Offload> offload = {},
                double norm_type = 2)
      : device_(device),
        allocator_(std::move(allocator)),
        choice_(std::move(offload)),
        norm_type_(norm_type) {}

  void set_stream(void* stream);
  [[nodiscard]] Device device() const { return device_; }
  [[nodiscard]] void* stream() const { return stream_; }
  Backend& backend();
  /// The back end, if the state is not beside the weights. Otherwise null.
  offload::OffloadBackend* offload();
  DeviceOps& ops();
  /// The ops of the device that this gradient is on.
  DeviceOps& ops_for(const Operand& gradient);
  /// Waits for an update in the background: for one parameter's weight, or for all of it.
  void wait(std::optional<std::size_t> parameter = std::nullopt);
  /// Waits for all work that uses the optimizer's memory, so that any of it can be freed.
  void release_work();

  /// While the optimizer sleeps, the back end that has its state. Otherwise null.
  [[nodiscard]] offload::OffloadBackend* sleeper() const { return sleeper_.get(); }
  void set_sleeper(std::unique_ptr<offload::OffloadBackend> sleeper) {
    sleeper_ = std::move(sleeper);
  }
  /// The back end that allocates the state, and reads and writes it outside a step.
  Backend& state_backend() { return sleeper_ ? *sleeper_ : backend(); }
  /// Calls `visit` on `offload` and on `sleeper`, where they exist.
  template <class Visit>
  void for_each_offload(const Visit& visit) {
    for (offload::OffloadBackend* one : {offload(), sleeper()}) {
      if (one != nullptr) visit(*one);
    }
  }

  /// Tensor ranges to measure, each assigned to a group. A group's tensors are on one device.
  struct Sample {
    std::vector<Segment> segments;
    std::vector<Operand> tensors;
    std::vector<StridedLayout> layouts;
    std::size_t groups = 0;

    void add(const Operand& tensor, Range range, std::size_t group);
  };

  /// Runs the step's measure pass, outside a step. Returns each group's totals.
  std::vector<math::Totals> measure(const Sample& sample, double norm_type, int threads);
  std::vector<double> norms(const Sample& sample, double norm_type, int threads);
  /// This rank's totals of each parameter's gradient, whichever rank owns the parameter.
  std::vector<math::Totals> measure_each(const Parameters& parameters, double norm_type,
                                         int threads);

 private:
  /// Measures the sample's tensors that are `on_host`, or else the others.
  std::vector<math::Totals> measure_where(bool on_host, const Sample& sample, double norm_type,
                                          int threads);

  Device device_;
  Allocator allocator_;
  std::optional<Offload> choice_;
  double norm_type_;
  void* stream_ = nullptr;
  std::unique_ptr<Backend> backend_;
  offload::OffloadBackend* offload_ = nullptr;
  std::unique_ptr<offload::OffloadBackend> sleeper_;
  std::unique_ptr<DeviceOps> ops_;
  std::unique_ptr<DeviceOps> host_ops_;
  std::unique_ptr<Backend> probe_;  // Separate, so that the step's tables stay valid.
  u64 revision_ = 0;
};

}  // namespace halfstep
