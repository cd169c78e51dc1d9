// Applies the caller's loss-scale settings to the control block. A change is deferred between a
// scaled backward and its step, since gradients must be unscaled by the scale they carry.
#pragma once

#include <halfstep/optimizer.h>

#include <functional>
#include <memory>
#include <optional>

#include "backend/backend.h"

namespace halfstep {

inline constexpr const char* kLossWasNotScaled =
    "A loss scale is on, but the loss did not go through it, so unscaling would make these "
    "gradients far too small. Call opt.backward(loss) or opt.scale_loss(loss).backward() (in "
    "C++, begin_backward), or pass loss_scale=None if the loss is not scaled. Parameters that "
    "share one scaled loss belong in one optimizer.";

class LossScaling {
 public:
  explicit LossScaling(const LossScale& choice);

  /// Turns an automatic loss scale into a dynamic one, for good.
  void notice_float16();
  /// Like `notice_float16`, but takes effect for the loss that is about to be scaled.
  void start_now(Backend& backend);
  void set_override(std::optional<double> scale);

  /// Writes pending changes into the control block, unless a scaled loss awaits its step.
  void apply(Backend& backend);
  void begin_backward(Backend& backend);
  /// Throws StepError if gradients would be unscaled that never were scaled.
  void check_loss_was_scaled() const;
  /// Throws StepError if this scale was applied to the loss in a step driven by a GradScaler.
  void check_rests() const;
  /// Whether the scale in force can be other than 1.
  [[nodiscard]] bool scales() const { return scales_; }
  /// Whether this rank scaled a loss since the last step, or has no need to.
  [[nodiscard]] bool accounted_for() const { return loss_was_scaled_ || !scales_; }
  /// The settings that ranks must agree on.
  [[nodiscard]] std::string describe() const;
  void end_step();
  /// A counter that changes whenever the scale in force may have changed.
  [[nodiscard]] u64 epoch() const { return writes_ + steps_; }
  /// Whether `notice_float16` would turn a scale on.
  [[nodiscard]] bool undecided() const { return automatic_ && !dynamic_; }
  /// Copies a step's result into the caller's DynamicLossScale, unless the control block has been
  /// written since this call.
  using Viewer = std::function<void(const math::Control&)>;
  [[nodiscard]] Viewer viewer() {
    return [this, writes = writes_](const math::Control& control) {
      if (writes == writes_) show(control);
    };
  }

  [[nodiscard]] RunState save(Backend& backend) const;
  void restore(const RunState& state, Backend& backend);

 private:
  void show(const math::Control& control);
  [[nodiscard]] bool edited() const { return dynamic_ && dynamic_->edits_ != edits_seen_; }

  bool automatic_;
  double fixed_ = 1;
  std::optional<double> override_;
  std::shared_ptr<DynamicLossScale> dynamic_;
  LossScaleSettings settings_;  // The settings of the dynamic scale in force.
  std::optional<u64> edits_seen_;
  bool stale_ = true;
  bool scales_ = false;
  u64 writes_ = 0;
  u64 steps_ = 0;
  std::optional<DynamicLossScale> loaded_;  // A loaded scale, kept until float16 is seen.
  bool loss_was_scaled_ = false;
};

}  // namespace halfstep
