// A closer look at each tensor, which only some steps take. It informs, and never decides: so its
// sums may be made in any order.
#pragma once

#include "core/portable.h"

namespace halfstep::math {

/// `gradients` also happens unasked, in a step that is skipped as a spike.
enum class StatsDepth : u32 { none, gradients, weights };

/// A float16 under this has three bits or fewer, and its smaller kin have become zero.
inline constexpr float kFaint = 0x1P-21F;

/// Sums over one segment. The gradient is as it came, with its loss scale.
struct TensorStats {
  double elements;
  double zeros;
  double faint;  ///< Not zero, but under kFaint.
  double gradient_squares;
  double weight_squares;  ///< Of the masters before the update.
  double update_squares;
};

inline constexpr double TensorStats::* kStatsFields[] = {
    &TensorStats::elements,         &TensorStats::zeros,          &TensorStats::faint,
    &TensorStats::gradient_squares, &TensorStats::weight_squares, &TensorStats::update_squares};

HALFSTEP_INLINE void gradient_stats(TensorStats& stats, double element) {
  stats.elements += 1;
  stats.zeros += element == 0 ? 1 : 0;
  stats.faint += element != 0 && element < kFaint && element > -kFaint ? 1 : 0;
  stats.gradient_squares += element * element;
}

HALFSTEP_INLINE void stats_weight(TensorStats& stats, double before, double after) {
  stats.weight_squares += before * before;
  stats.update_squares += (after - before) * (after - before);
}

}  // namespace halfstep::math
