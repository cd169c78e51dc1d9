// The parameters, groups and options that an optimizer is built from.
#pragma once

#include <halfstep/loss_scale.h>
#include <halfstep/muon.h>
#include <halfstep/offload.h>
#include <halfstep/tensor.h>

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <variant>
#include <vector>

namespace halfstep {

/// A setting of a rule that has no field in Hyperparameters.
struct NamedSetting {
  std::string name;
  double value = 0;

  bool operator==(const NamedSetting&) const = default;
};

/// Hyperparameters as in torch.optim. They may change between steps; each rule reads only its own.
struct Hyperparameters {
  double lr = 1e-3;
  double beta1 = 0.9;
  double beta2 = 0.999;
  double eps = 1e-8;
  double weight_decay = 1e-2;
  bool maximize = false;
  bool amsgrad = false;
  bool coupled_decay = false;  ///< Makes "adamw" Adam, which adds the decay to the gradient.
  double momentum = 0;
  double dampening = 0;
  bool nesterov = false;
  bool cautious_decay = false;  ///< Decoupled decay only where it points the way the update does.
  std::vector<NamedSetting> named{};  ///< A setting left out has its rule's default.

  bool operator==(const Hyperparameters&) const = default;
};

/// Throws ArgumentError for a value out of range, or a name that no rule has.
void validate(const Hyperparameters& hyperparameters);

/// The arrays of state that a rule keeps with these settings, by torch's names. Throws
/// ArgumentError for an unknown rule.
std::vector<std::string> moment_names(const std::string& rule, const Hyperparameters& settings);

struct Parameter {
  std::string name{};  ///< The name in reports and errors. Empty gives "param_groups[0][3]".
  TensorView weight{};
  std::optional<TensorView> gradient{};  ///< Without one, steps leave the parameter alone.

  // ZeRO lays out its buckets before it sees a gradient.

  bool frozen = false;  ///< No gradient is expected. One that comes all the same is sent late.
  std::optional<DType> gradient_dtype{};  ///< Defaults to the gradient's or the weight's dtype.
};

enum class Moments : std::uint8_t { fp32, bf16, eight_bit };

/// Returns "fp32", "bf16" or "8bit".
std::string to_string(Moments moments);
/// Throws ArgumentError for any other name.
Moments moments_named(const std::string& name);

/// How state is stored. The default is exact. The others round stochastically.
struct Format {
  Moments moments = Moments::fp32;
  /// If false, a bfloat16 weight is updated directly. float16 needs true; wider types ignore it.
  bool master_weights = true;

  bool operator==(const Format&) const = default;
};

struct Group {
  std::string name{};
  Hyperparameters hyperparameters{};
  std::vector<Parameter> parameters{};
  Format format{};
  std::string rule{};   ///< Empty means `Options::rule`.
  Matrices matrices{};  ///< For the rule "muon".
};

/// A dynamic scale if any parameter is float16, and otherwise none.
struct AutoLossScale {};

/// A number is a static scale, and 1 is none. A DynamicLossScale gives the optimizer its
/// settings and first state, and from then on shows the optimizer's scale.
using LossScale = std::variant<AutoLossScale, double, std::shared_ptr<DynamicLossScale>>;

enum class LogLevel : std::uint8_t { info, warning };

/// Returns at least `bytes` of GPU memory, aligned to 64, for the optimizer's current stream.
using Allocator = std::function<std::shared_ptr<void>(std::size_t bytes, Device device)>;

/// Skips a step whose norm is far above those of the last steps that were taken.
struct SpikeGuard {
  double sigmas = 6;              ///< A spike is more than this many deviations over their mean,
  double min_ratio = 2.5;         ///< and more than this many times the mean.
  std::int64_t window = 128;      ///< At most 1024.
  std::int64_t armed_after = 64;  ///< From 2 up to `window`.
  std::int64_t patience = 3;      ///< After this many skips in a row, the new level is accepted.
};

/// Throws ArgumentError for a value out of range.
void validate(const SpikeGuard& guard);

/// An exponential moving average of the masters: e += (1 - decay) * (master - e).
struct Ema {
  double decay = 0.999;
  bool warmup = false;     ///< Update number t has a decay of at most (1 + t) / (10 + t).
  std::int64_t every = 1;  ///< The average is updated in every so many steps that are not skipped.
};

/// Throws ArgumentError for a value out of range.
void validate(const Ema& ema);

struct Options {
  /// The rule of groups that name none, such as "adamw", "sgd" or "lion". With "external" the
  /// caller updates: see `Optimizer::finish_step`.
  std::string rule = "adamw";
  std::optional<double> max_grad_norm{};  ///< Clip to this norm.
  double norm_type = 2;                   ///< Any p >= 1, or infinity.
  bool clip_per_group = false;            ///< Clip each group by its own norm.
  LossScale loss_scale{};
  /// NonFiniteError after this many skips in a row that a lower scale cannot cure.
  std::optional<std::int64_t> max_skipped_steps = 100;
  std::optional<Offload> offload{};
  std::uint64_t seed = 0;  ///< With each parameter's name, it seeds stochastic rounding.
  Allocator allocator{};   ///< Defaults to cudaMalloc.
  /// Receives messages about skips, scale changes and underflow.
  std::function<void(LogLevel, const std::string&)> log{};
  std::optional<SpikeGuard> skip_spikes{};
  /// Each step is appended to this file as JSON Lines, by the lowest rank that names one.
  std::string log_path{};
  /// The steps between per-tensor statistics in the log. 0 means never.
  std::int64_t log_tensors_every = 100;
  MatrixLibrary matrix_library{};  ///< The rule "muon" needs one.
  std::optional<Ema> ema{};
};

struct StepOptions {
  double grad_multiplier = 1;  ///< Applied with the unscaling, before the norm is taken.
  int threads = 0;             ///< Host threads; 0 picks a default. Results do not depend on it.
  /// The scale that the caller's loss scaler applied. The optimizer's own loss scaling is then off.
  std::optional<double> outer_scale{};
  bool overflowed = false;  ///< Skip the step, whatever the gradients are by now.
  /// Called once the step's checks have passed and its state exists, and before any weight changes.
  /// An Error that it throws refuses the step on all ranks.
  std::function<void()> on_prepared{};
};

}  // namespace halfstep
