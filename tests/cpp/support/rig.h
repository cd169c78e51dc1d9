// Drives a CPU kernel table, or a back end made from one, without the optimizer.
#pragma once

#include <gtest/gtest.h>

#include <deque>
#include <memory>
#include <vector>

#include "backend/backend.h"
#include "backend/cpu/kernels.h"
#include "support/values.h"

namespace halfstep::test {

/// Those that this processor runs, and the AVX-512 body on baseline instructions.
std::vector<const cpu::Kernels*> kernel_tables();

/// A parameter with its gradient and zeroed state, as raw memory.
struct HostParameter {
  HostParameter(DType weight_type, const Values& weights, DType gradient_type,
                const Values& gradients);

  /// One call of the update kernel on the whole parameter.
  void update(const cpu::Kernels& kernels, const Hyperparameters& hyperparameters, i64 step = 1,
              int formula = 0);
  [[nodiscard]] Values masters() const;
  bool operator==(const HostParameter&) const = default;

  DType dtype, gradient_dtype;
  i64 count;
  Bytes weight, gradient, extra, exp_avg, exp_avg_sq, max_exp_avg_sq;
};

/// Part of a parameter, by default all of it.
struct Slice {
  i64 begin = 0;
  i64 end = -1;
  bool counted = true;
  i32 group = 0;
};

/// One rank's back end and its work. Add all segments before the first step.
class Rig {
 public:
  explicit Rig(const cpu::Kernels& kernels);

  void add(HostParameter& parameter, const Slice& share = {});
  void add(Segment segment, const Operand& gradient);

  Slots measure();
  /// Decides and updates.
  const StepRecord& finish();
  const StepRecord& step();

  math::StepSettings settings{.max_norm = kInf,
                              .norm_type = 2,
                              .grad_multiplier = 1,
                              .max_skipped_steps = 100,
                              .groups = 1,
                              .ranks = 1,
                              .rank = 0,
                              .clip_per_group = false};
  Hyperparameters hyperparameters{};  ///< Of every group.
  int threads = 0;

 private:
  Work work();

  std::unique_ptr<Backend> backend_;
  std::vector<math::Settings> group_settings_;
  std::vector<Segment> segments_;
  std::vector<Operand> gradients_;
  std::deque<double> steps_;
};

/// One step of all ranks together, with their slots gathered as a communicator would.
std::vector<StepRecord> step_together(const std::vector<Rig*>& ranks);

}  // namespace halfstep::test
