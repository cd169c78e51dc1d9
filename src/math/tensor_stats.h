// Per-tensor statistics, which only some steps compute. They never affect the step's decision, so
// their sums may be made in any order.
#pragma once

#include "core/portable.h"

namespace halfstep::math {

/// Which stats a step computes. A step skipped as a spike computes `gradients` unasked.
enum class StatsDepth : u32 { none, gradients, weights };

/// A float16 under this has at most three significant bits, and smaller values have become zero.
inline constexpr float kFaint = 0x1P-21F;

/// Sums over one segment. The gradient is as it came, with its loss scale.
struct TensorStats {
  double elements;
  double zeros;
  double faint;  ///< Not zero, but under kFaint.
  double gradient_squares;
  double weight_squares;  ///< The masters' squares before the update.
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
