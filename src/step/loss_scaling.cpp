#include "step/loss_scaling.h"

#include <utility>

#include "core/float_mode.h"
#include "core/text.h"

namespace halfstep {

LossScaling::LossScaling(const LossScale& choice)
    : automatic_(std::holds_alternative<AutoLossScale>(choice)) {
  if (const auto* scale = std::get_if<double>(&choice)) fixed_ = *scale;
  if (const auto* scale = std::get_if<std::shared_ptr<DynamicLossScale>>(&choice))
    dynamic_ = *scale;
}

void LossScaling::notice_float16() {
  if (!undecided()) return;
  dynamic_ = std::make_shared<DynamicLossScale>();
  if (const auto loaded = std::exchange(loaded_, std::nullopt)) dynamic_->load(*loaded);
}

void LossScaling::start_now(Backend& backend) {
  if (!undecided()) return;
  notice_float16();
  loss_was_scaled_ = false;
  apply(backend);
}

void LossScaling::end_step() {
  loss_was_scaled_ = false;
  loaded_.reset();
  ++steps_;
}

void LossScaling::set_override(std::optional<double> scale) {
  if (scale) math::check_scale("The loss scale", *scale);
  override_ = scale;
  stale_ = true;
}

void LossScaling::apply(Backend& backend) {
  if (loss_was_scaled_ || !(stale_ || edited())) return;
  const DefaultFloatMode mode;
  math::Control control = backend.control();
  if (edited()) {
    settings_ = dynamic_->settings();
    control.rule = math::rule_of(settings_);
    control.dynamic = dynamic_->state();
  }
  control.adapts = dynamic_ && !override_;
  control.loss_scale = control.adapts ? control.dynamic.scale : override_.value_or(fixed_);
  backend.set_control(control);
  ++writes_;
  if (dynamic_) edits_seen_ = dynamic_->edits_;
  show(control);
  scales_ = control.adapts || control.loss_scale != 1;
  stale_ = false;
}

void LossScaling::begin_backward(Backend& backend) {
  apply(backend);
  loss_was_scaled_ = true;
}

void LossScaling::check_loss_was_scaled() const {
  require<StepError>(accounted_for(), kLossWasNotScaled);
}

void LossScaling::check_rests() const {
  require<StepError>(!(scales_ && loss_was_scaled_), "The loss went through the optimizer's own ",
                     "loss scale, and the step comes from a GradScaler. Use one of the two.");
}

std::string LossScaling::describe() const {
  if (!dynamic_) return cat(fixed_);
  const LossScaleSettings& s = dynamic_->settings();
  const math::ScaleRule rule = math::rule_of(s);
  return cat("dynamic (", s.policy, ", from ", s.init_scale.value(), ", factors ", rule.growth,
             " and ", rule.backoff, ", interval ", rule.interval, ", hysteresis ", rule.hysteresis,
             rule.consecutive_hysteresis ? " in a row" : "", ", range ", rule.min_scale, " to ",
             rule.max_scale, rule.raise_at_floor ? ", raising at the floor)" : ")");
}

void LossScaling::show(const math::Control& control) {
  if (dynamic_ && !edited()) dynamic_->state_ = control.dynamic;
}

RunState LossScaling::save(Backend& backend) const {
  const math::Control control = backend.control();
  RunState state{.steps = control.steps,
                 .hopeless_skips = control.hopeless_skips,
                 .loss_scale = loaded_,
                 .loss_scale_override = override_,
                 .ema_steps = control.ema_steps};
  if (dynamic_) {
    state.loss_scale = edited() ? *dynamic_ : DynamicLossScale(settings_, control.dynamic);
  }
  return state;
}

void LossScaling::restore(const RunState& state, Backend& backend) {
  math::Control control = backend.control();
  control.steps = state.steps;
  control.hopeless_skips = state.hopeless_skips;
  control.ema_steps = state.ema_steps;
  backend.set_control(control);
  if (dynamic_ && state.loss_scale) dynamic_->load(*state.loss_scale);
  if (undecided()) loaded_ = state.loss_scale;
  set_override(state.loss_scale_override);
  // Gradients from before the load are good only if the scale is still the one they carry.
  const bool was_scaled = std::exchange(loss_was_scaled_, false);
  apply(backend);
  loss_was_scaled_ = was_scaled && backend.control().loss_scale == control.loss_scale;
}

}  // namespace halfstep
