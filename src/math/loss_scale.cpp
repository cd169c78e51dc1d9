// The policies' defaults and checks.
#include <halfstep/loss_scale.h>

#include <array>
#include <cmath>

#include "core/float_mode.h"
#include "core/text.h"
#include "math/scale_rule.h"

namespace halfstep {
namespace {

struct PolicyDefaults {
  const char* name;
  double init_scale;
  i64 growth_interval;
  i64 hysteresis;
  std::optional<double> min_scale;
};

constexpr std::array<PolicyDefaults, 5> kPolicies{{
    {"torch", 0x1P16, 2000, 1, std::nullopt},
    {"deepspeed_fp16", 0x1P16, 1000, 1, 1.0},
    {"deepspeed", 0x1P16, 1000, 2, 1.0},
    {"megatron", 0x1P32, 1000, 2, 1.0},
    {"internlm", 0x1P16, 1000, 2, std::nullopt},
}};

const PolicyDefaults& defaults_of(ScalePolicy policy) {
  return kPolicies.at(static_cast<std::size_t>(policy));
}

bool is_deepspeed(ScalePolicy policy) {
  return policy == ScalePolicy::deepspeed || policy == ScalePolicy::deepspeed_fp16;
}

LossScaleSettings completed(LossScaleSettings s) {
  const auto& defaults = defaults_of(s.policy);
  if (!s.min_scale) s.min_scale = defaults.min_scale;
  if (s.min_scale) math::check_scale("min_scale", *s.min_scale);
  if (s.max_scale == INFINITY) s.max_scale.reset();
  if (s.max_scale) math::check_scale("max_scale", *s.max_scale);
  const double low = s.min_scale.value_or(math::kSmallestScale);
  const double high = s.max_scale.value_or(math::kLargestScale);
  require(high >= low, "max_scale (", high, ") is under min_scale (", low, ").");

  const double init = s.init_scale.value_or(smaller(larger(defaults.init_scale, low), high));
  math::check_scale("init_scale", init);
  require(init >= low, "init_scale (", init, ") is under min_scale (", low, ").");
  require(init <= high, "init_scale (", init, ") is over max_scale (", high, ").");

  const double growth = s.growth_factor.value_or(2);
  require(growth > 1 && growth <= math::kLargestScale,
          "growth_factor must be finite and over 1, not ", growth, ".");
  // DeepSpeed has one factor for both directions.
  const double backoff = s.backoff_factor.value_or(is_deepspeed(s.policy) ? 1 / growth : 0.5);
  require(backoff > 0 && backoff < 1, "backoff_factor must be between 0 and 1, not ", backoff, ".");

  const i64 interval = s.growth_interval.value_or(defaults.growth_interval);
  require(interval >= 1, "growth_interval must be at least 1, not ", interval, ".");
  const i64 hysteresis = s.hysteresis.value_or(defaults.hysteresis);
  require(hysteresis >= 0, "hysteresis must be at least 0, not ", hysteresis, ".");

  s.init_scale = init;
  s.growth_factor = growth;
  s.backoff_factor = backoff;
  s.growth_interval = interval;
  s.hysteresis = hysteresis;
  s.raise_error_at_min_scale =
      s.raise_error_at_min_scale.value_or(s.policy == ScalePolicy::deepspeed);
  return s;
}

}  // namespace

void math::check_scale(const char* name, double scale) {
  require(scale >= kSmallestScale && scale <= kLargestScale, name,
          " must be positive and within float32's range, not ", scale, ".");
}

math::ScaleRule math::rule_of(const LossScaleSettings& s) {
  const bool deepspeed = is_deepspeed(s.policy);
  const double growth = s.growth_factor.value();
  const double backoff = s.backoff_factor.value();
  const auto single = [](bool wanted, double x) { return wanted ? through_float(x) : x; };
  const bool single_factors = !deepspeed && s.policy != ScalePolicy::torch;
  return {.growth = single(single_factors, growth),
          .backoff = single(single_factors, backoff),
          .min_scale = single(!deepspeed, s.min_scale.value_or(kSmallestScale)),
          .max_scale = single(!deepspeed, s.max_scale.value_or(INFINITY)),
          .interval = s.growth_interval.value(),
          .delay = deepspeed ? 1 : 0,
          .hysteresis = s.hysteresis.value(),
          .consecutive_hysteresis = s.consecutive_hysteresis,
          .single_precision = !deepspeed,
          .cut_divides = deepspeed && std::abs(backoff * growth - 1) < 1e-15,
          .raise_at_floor = s.raise_error_at_min_scale.value()};
}

std::string to_string(ScalePolicy policy) { return defaults_of(policy).name; }

ScalePolicy scale_policy(std::string_view name) {
  std::string known;
  for (std::size_t i = 0; i < kPolicies.size(); ++i) {
    if (name == kPolicies[i].name) return static_cast<ScalePolicy>(i);
    known += cat(i == 0 ? "" : ", ", kPolicies[i].name);
  }
  throw ArgumentError(cat("Unknown loss-scale policy '", name, "'. Choose one of ", known, "."));
}

DynamicLossScale::DynamicLossScale(const LossScaleSettings& settings) {
  const DefaultFloatMode mode;
  settings_ = completed(settings);
  const auto rule = math::rule_of(settings_);
  state_.scale = math::rounded_scale(rule, settings_.init_scale.value());
  state_.hysteresis_left = rule.hysteresis;
}

DynamicLossScale::DynamicLossScale(const LossScaleSettings& settings, const LossScaleState& state)
    : DynamicLossScale(settings) {
  math::check_scale("scale", state.scale);
  require(state.clean_steps >= 0 && state.clean_steps < math::kLargestCount,
          "clean_steps must be between 0 and 2^62, not ", state.clean_steps, ".");
  require(state.hysteresis_left >= 0, "hysteresis_left must be at least 0, not ",
          state.hysteresis_left, ".");
  state_ = state;
}

void DynamicLossScale::update(bool overflow) {
  const DefaultFloatMode mode;
  const auto rule = math::rule_of(settings_);
  if (overflow) {
    require<NonFiniteError>(math::after_overflow(rule, state_),
                            "Gradients overflow with the loss scale already at its minimum of ",
                            rule.min_scale, ". Look for a NaN or inf in the data or the model.");
  } else {
    math::after_clean_step(rule, state_);
  }
  ++edits_;
}

void DynamicLossScale::load(const DynamicLossScale& saved) {
  settings_ = saved.settings_;
  state_ = saved.state_;
  ++edits_;
}

}  // namespace halfstep
