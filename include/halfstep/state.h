// The state that an optimizer keeps from step to step.
#pragma once

#include <halfstep/loss_scale.h>
#include <halfstep/tensor.h>

#include <cstdint>
#include <optional>
#include <vector>

namespace halfstep {

/// One parameter's state, live: what is written here, the next step reads. The tensors have the
/// weight's shape, and the order in memory that it had when they were made. With `offload` they
/// are on the host. Under ZeRO they are flat, and hold the elements of `Optimizer::shard`.
struct ParameterState {
  Tensor step;  ///< The updates taken, as a float64 scalar.
  /// The moments, in the order of `moment_names`. float32, or float64 for a float64 weight; at low
  /// precision, bfloat16 or uint8 codes.
  std::vector<Tensor> moments;
  /// For each 8-bit moment, a bfloat16 scale per 32 elements. Such state is always row-major.
  std::vector<Tensor> scales;
  /// The float32 master of a float16 weight, or the int16 remainder of a bfloat16 one. Otherwise,
  /// or without `master_weights`, absent. With the rule "external", bfloat16 has a float32 master.
  std::optional<Tensor> master;
  /// While the parameter is `pending`, the unscaled and clipped gradient, in the master's type.
  std::optional<Tensor> gradient;
  /// With `Options::ema`, in the master's type. While it is absent, it equals the master.
  std::optional<Tensor> average;
};

/// The state that a resumed run needs beside hyperparameters and each parameter's state.
struct RunState {
  std::int64_t steps = 0;
  std::int64_t hopeless_skips = 0;  ///< The count that `max_skipped_steps` limits.
  std::optional<DynamicLossScale> loss_scale{};
  std::optional<double> loss_scale_override{};
  std::vector<double> recent_norms{};  ///< The spike guard's history, oldest first.
  std::int64_t spikes_in_a_row = 0;
  /// The stochastic-rounding seed. Absent if it is 0 and all groups have the exact format. If it is
  /// absent, `set_run_state` keeps the optimizer's own.
  std::optional<std::uint64_t> seed{};
  std::int64_t ema_steps = 0;  ///< The steps that were taken with an average.
};

}  // namespace halfstep
