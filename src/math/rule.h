// What an update rule is made of. A formula in math/rules/ derives from `Formula`, and gives:
//
//   kRule, suits(h)   the rule's name, and whether this formula is the one for these settings
//   kMoments, kNames  its arrays of state. A rule's formulas all start with the same ones
//   Terms<Real>       made from the settings and the step's number, with `decay` and `step_size`
//   advance(...)      moves the moments on, and returns a Push
//
// The new weight is `weight * decay - direction(push) * step_size`.
#pragma once

#include <halfstep/options.h>

#include "core/portable.h"
#include "math/lanes.h"

namespace halfstep::math {

inline constexpr int kMostMoments = 3;

/// Moments under this become zero: subnormals are slow, and would never decay away. It is twice
/// the smallest normal number, so that a moment times its beta is not subnormal either.
template <class Real>
inline constexpr Real kSmallestMoment = sizeof(Real) == 4 ? Real(0x1P-125) : Real(0x1P-1021);

template <class F, class Real>
HALFSTEP_INLINE F zero_under(F x, Real least) {
  return Lanes<F>::abs(x) < least ? F{} : x;
}

/// A new moment. The lean formats go without `kFlush`, and do that more cheaply as they store it.
template <bool kFlush, class Real, bool kSquare = false, class F>
HALFSTEP_INLINE F flushed(F moment) {
  if constexpr (!kFlush) return moment;
  if constexpr (kSquare) return moment < kSmallestMoment<Real> ? F{} : moment;
  return zero_under(moment, kSmallestMoment<Real>);
}

/// The gradient of the loss plus an L2 penalty.
template <class F, class Real>
HALFSTEP_INLINE F penalised(F gradient, F weight, Real penalty) {
  return penalty == 0 ? gradient : gradient + weight * penalty;
}

/// The count is floating, as torch expects, and may have been edited to anything. A float32 would
/// stop at 2^24.
HALFSTEP_INLINE void count_step(double& step) { step = smaller(larger(step, 0.0) + 1, 0x1P53); }

template <class F>
struct Push {
  F size;
  F spread;  ///< For a `direction` that divides by it.
};

struct Formula {
  static constexpr bool kUpdates = true;
  static constexpr int kFirstSquare =
      kMostMoments;                            ///< The moments from it on are means of squares.
  static constexpr bool kReadsWeight = false;  ///< In `advance`.
  /// Whether kernels should overlap `direction` with the rest. The Push must then be the first
  /// moment and the last.
  static constexpr bool kSlow = false;

  static constexpr bool suits(const Hyperparameters& /*settings*/) { return true; }

  template <class Terms, class F>
  HALFSTEP_INLINE F direction(const Terms& /*terms*/, Push<F> push) {
    return push.size;
  }
};

}  // namespace halfstep::math
