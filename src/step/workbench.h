// Measures gradients outside a step, and holds the device's tools. Both are made on first use.
#pragma once

#include <memory>
#include <vector>

#include "backend/backend.h"
#include "backend/tools.h"
#include "step/parameters.h"

namespace halfstep {

class Workbench {
 public:
  Workbench(Device device, Allocator allocator)
      : device_(device), allocator_(std::move(allocator)) {}

  void set_stream(void* stream) { stream_ = stream; }
  [[nodiscard]] Device device() const { return device_; }
  [[nodiscard]] void* stream() const { return stream_; }
  Tools& tools();

  /// Ranges of tensors, each in a group.
  struct Sample {
    std::vector<Segment> segments;
    std::vector<Operand> tensors;
    std::vector<Walk> walks;
    std::size_t groups = 0;

    void add(const Operand& tensor, Range range, std::size_t group);
  };

  /// The step's own measure pass. Returns each group's totals.
  std::vector<math::Totals> measure(const Sample& sample, double norm_type, int threads);
  /// This rank's totals of each parameter's gradient, whoever owns it.
  std::vector<math::Totals> measure_each(const Parameters& parameters, double norm_type,
                                         int threads);

 private:
  Device device_;
  Allocator allocator_;
  void* stream_ = nullptr;
  std::unique_ptr<Tools> tools_;
  std::unique_ptr<Backend> probe_;  // Apart from the step's, whose tables thus stay as they are.
  u64 revision_ = 0;
};

}  // namespace halfstep
