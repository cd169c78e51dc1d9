// The dynamic loss scale, for use alone or in an optimizer.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace halfstep {

/// The library whose rules the scale follows, bit for bit.
/// docs/reference/numerics.md lists the differences.
enum class ScalePolicy : std::uint8_t { torch, deepspeed_fp16, deepspeed, megatron, internlm };

std::string to_string(ScalePolicy policy);
/// Throws ArgumentError for an unknown name.
ScalePolicy scale_policy(std::string_view name);

/// A setting left empty takes the policy's default.
struct LossScaleSettings {
  ScalePolicy policy = ScalePolicy::torch;
  std::optional<double> init_scale{};
  std::optional<double> growth_factor{};
  std::optional<double> backoff_factor{};
  std::optional<std::int64_t> growth_interval{};  ///< Clean steps in a row before the scale grows.
  std::optional<std::int64_t> hysteresis{};       ///< Overflows since growth before it is cut.
  bool consecutive_hysteresis = false;            ///< Any clean step refills the hysteresis.
  std::optional<double> min_scale{};
  std::optional<double> max_scale{};
  std::optional<bool> raise_error_at_min_scale{};

  bool operator==(const LossScaleSettings&) const = default;
};

struct LossScaleState {
  double scale = 1;
  std::int64_t clean_steps = 0;      ///< Clean steps since the last overflow.
  std::int64_t hysteresis_left = 1;  ///< The overflow that finds this at 1 or less cuts the scale.

  bool operator==(const LossScaleState&) const = default;
};

class DynamicLossScale {
 public:
  /// Throws ArgumentError for a setting out of range.
  explicit DynamicLossScale(const LossScaleSettings& settings = {});
  /// Continues from what `settings()` and `state()` gave.
  DynamicLossScale(const LossScaleSettings& settings, const LossScaleState& state);

  [[nodiscard]] double scale() const { return state_.scale; }
  [[nodiscard]] double inv_scale() const { return 1 / state_.scale; }
  /// The settings, with the policy's defaults filled in.
  [[nodiscard]] const LossScaleSettings& settings() const { return settings_; }
  [[nodiscard]] const LossScaleState& state() const { return state_; }

  /// Call once a step. With `raise_error_at_min_scale`, a cut that is due at the floor throws
  /// NonFiniteError and changes nothing.
  void update(bool overflow);

  /// Takes the other's settings and state. An optimizer that holds this scale follows.
  void load(const DynamicLossScale& saved);

 private:
  friend class LossScaling;

  LossScaleSettings settings_;
  LossScaleState state_;
  std::uint64_t edits_ = 0;  // Tells an optimizer the caller's changes from its own.
};

}  // namespace halfstep
