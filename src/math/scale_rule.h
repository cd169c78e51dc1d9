// How a dynamic loss scale moves. The five policies are five settings of one rule.
#pragma once

#include <halfstep/loss_scale.h>

#include "core/portable.h"
#include "math/half.h"

namespace halfstep::math {

/// Every scale stays a normal float32, since the loss is multiplied in float32.
inline constexpr double kSmallestScale = 0x1P-126;
inline constexpr double kLargestScale = kLargestFloat;
/// A loaded counter stays under this, so that counting on cannot overflow.
inline constexpr i64 kLargestCount = i64{1} << 62;

/// Throws ArgumentError, naming the setting, for a scale outside that range.
void check_scale(const char* name, double scale);

struct ScaleRule {
  double growth;
  double backoff;
  double min_scale;
  double max_scale;  ///< Infinite if there is none.
  i64 interval;
  i64 delay;  ///< Clean steps after an overflow that do not count towards the interval.
  i64 hysteresis;
  bool consecutive_hysteresis;
  bool single_precision;  ///< Each new scale is rounded to float32.
  bool cut_divides;       ///< A cut divides by `growth`, which rounds unlike a product.
  bool raise_at_floor;
};

/// The rule for settings that a DynamicLossScale has checked and completed.
ScaleRule rule_of(const LossScaleSettings& settings);

HALFSTEP_INLINE double through_float(double x) {
  // Without volatile, GCC 12's vectoriser drops such a pair of conversions.
  const volatile auto narrow = static_cast<float>(x);
  return narrow;
}

HALFSTEP_INLINE double rounded_scale(const ScaleRule& rule, double scale) {
  return rule.single_precision ? through_float(scale) : scale;
}

/// Returns false, and leaves `state` alone, where the rule raises an error.
HALFSTEP_INLINE bool after_overflow(const ScaleRule& rule, LossScaleState& state) {
  if (state.hysteresis_left > 1) {
    --state.hysteresis_left;
  } else {
    if (rule.raise_at_floor && state.scale <= rule.min_scale) return false;
    const double cut = rule.cut_divides ? state.scale / rule.growth : state.scale * rule.backoff;
    state.scale = larger(rounded_scale(rule, cut), rule.min_scale);
  }
  state.clean_steps = 0;
  return true;
}

HALFSTEP_INLINE void after_clean_step(const ScaleRule& rule, LossScaleState& state) {
  const i64 counted = ++state.clean_steps - rule.delay;
  const bool grows = counted > 0 && counted % rule.interval == 0;
  if (grows || rule.consecutive_hysteresis) state.hysteresis_left = rule.hysteresis;
  if (!grows) return;
  const double grown = smaller(state.scale * rule.growth, rule.max_scale);
  if (grown <= kLargestScale) state.scale = rounded_scale(rule, grown);
}

}  // namespace halfstep::math
