// AdamW (Loshchilov and Hutter, "Decoupled Weight Decay Regularization"), as torch arranges it.
#pragma once

#include <halfstep/options.h>

#include "core/portable.h"
#include "math/lanes.h"
#include "math/power.h"

namespace halfstep::math {

/// Moments under this become zero: subnormals are slow, and would never decay away. It is twice
/// the smallest normal number, so that a moment times its beta is not subnormal either.
template <class Real>
inline constexpr Real kSmallestMoment = sizeof(Real) == 4 ? Real(0x1P-125) : Real(0x1P-1021);

/// The count is a float32, as in torch, and may have been edited to anything.
HALFSTEP_INLINE void count_step(float& step) { step = smaller(larger(step, 0.0F) + 1, 0x1P24F); }

/// The same for all elements of one parameter in one step.
template <class Real>
struct Coefficients {
  Real range_shift;  ///< A power of two that keeps `multiplier` a normal number.
  Real multiplier;   ///< Unscales and clips.
  Real beta1, rest1, beta2, rest2;
  Real decay;
  Real step_size;
  Real correction2;
  Real eps;
};

/// `step` counts this update, from 1.
template <class Real>
HALFSTEP_INLINE Coefficients<Real> coefficients(const Hyperparameters& h, double multiplier,
                                                i64 step) {
  const double shift = multiplier < 0x1P-100 ? 0x1P-100 : multiplier > 0x1P100 ? 0x1P100 : 1;
  const double correction2 = 1 / Lanes<double>::sqrt(1 - integer_power(h.beta2, step));
  // An eps under the root of a flushed second moment would let the update blow up.
  const double least_eps = Lanes<double>::sqrt(kSmallestMoment<Real>) * correction2;
  return {static_cast<Real>(shift),
          static_cast<Real>((h.maximize ? -multiplier : multiplier) / shift),
          static_cast<Real>(h.beta1),
          static_cast<Real>(1 - h.beta1),
          static_cast<Real>(h.beta2),
          static_cast<Real>(1 - h.beta2),
          static_cast<Real>(1 - h.lr * h.weight_decay),
          static_cast<Real>(h.lr / (1 - integer_power(h.beta1, step))),
          static_cast<Real>(correction2),
          static_cast<Real>(larger(h.eps, least_eps))};
}

// The update in three stages, so that a kernel can overlap the slow middle one with the others.

template <class F, class Real>
HALFSTEP_INLINE void update_moments(const Coefficients<Real>& c, F gradient, F& m, F& v) {
  const F g = gradient * c.range_shift * c.multiplier;
  m = m * c.beta1 + g * c.rest1;
  v = v * c.beta2 + g * g * c.rest2;
  m = Lanes<F>::abs(m) < kSmallestMoment<Real> ? F{} : m;
  v = v < kSmallestMoment<Real> ? F{} : v;
}

template <class F, class Real>
HALFSTEP_INLINE F direction(const Coefficients<Real>& c, F m, F v) {
  // A first moment about to vanish moves no weight, so that the step is not subnormal.
  const F push = Lanes<F>::abs(m) < kSmallestMoment<Real> * Real(0x1P25) ? F{} : m;
  return push / (Lanes<F>::sqrt(v) * c.correction2 + c.eps);
}

template <class F, class Real>
HALFSTEP_INLINE F moved(const Coefficients<Real>& c, F weight, F direction) {
  return weight * c.decay - direction * c.step_size;
}

}  // namespace halfstep::math
