// The back end, device ops and stream of the parameters' device. Each is made on first use.
#pragma once

#include <memory>
#include <vector>

#include "backend/backend.h"
#include "backend/device_ops.h"
#include "step/parameters.h"

namespace halfstep {

class DeviceContext {
 public:
  DeviceContext(Device device, Allocator allocator, bool offload = false)
      : device_(device), allocator_(std::move(allocator)), offload_(offload) {}

  void set_stream(void* stream);
  [[nodiscard]] Device device() const { return device_; }
  [[nodiscard]] void* stream() const { return stream_; }
  Backend& backend();
  DeviceOps& ops();
  /// Waits for all work that uses the optimizer's memory, so that any of it can be freed.
  void release_work();

  /// Tensor ranges to measure, each assigned to a group.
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
  Device device_;
  Allocator allocator_;
  bool offload_;
  void* stream_ = nullptr;
  std::unique_ptr<Backend> backend_;
  std::unique_ptr<DeviceOps> ops_;
  std::unique_ptr<Backend> probe_;  // Separate, so that the step's tables stay valid.
  u64 revision_ = 0;
};

}  // namespace halfstep
