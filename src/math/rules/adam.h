// Adam (Kingma and Ba), AdamW (Loshchilov and Hutter) and AMSGrad (Reddi et al.), as torch
// arranges them.
#pragma once

#include "math/power.h"
#include "math/rule.h"

namespace halfstep::math {

template <bool kCoupled, bool kAmsgrad>
struct Adam : Formula {
  static constexpr const char* kRule = "adamw";
  static constexpr int kMoments = kAmsgrad ? 3 : 2;
  static constexpr const char* kNames[] = {"exp_avg", "exp_avg_sq", "max_exp_avg_sq"};
  static constexpr int kFirstSquare = 1;
  static constexpr bool kReadsWeight = kCoupled;
  static constexpr bool kSlow = true;

  static constexpr bool suits(const Hyperparameters& h) {
    return h.amsgrad == kAmsgrad && (kCoupled || !h.coupled_decay || h.weight_decay == 0);
  }

  template <class Real>
  struct Terms {
    Real beta1, rest1, beta2, rest2, penalty, decay, step_size, correction2, eps;
  };

  template <class Real>
  HALFSTEP_INLINE Terms<Real> terms(const Hyperparameters& h, i64 step) {
    const double correction2 = 1 / Lanes<double>::sqrt(1 - integer_power(h.beta2, step));
    // An eps under the root of a flushed second moment would let the update blow up.
    const double least_eps = Lanes<double>::sqrt(kSmallestMoment<Real>) * correction2;
    return {Real(h.beta1),
            Real(1 - h.beta1),
            Real(h.beta2),
            Real(1 - h.beta2),
            Real(h.coupled_decay ? h.weight_decay : 0),
            Real(h.coupled_decay ? 1 : 1 - h.lr * h.weight_decay),
            Real(h.lr / (1 - integer_power(h.beta1, step))),
            Real(correction2),
            Real(larger(h.eps, least_eps))};
  }

  template <bool kFlush, class F, class Real>
  HALFSTEP_INLINE Push<F> advance(const Terms<Real>& t, F g, F weight, F* moments) {
    if constexpr (kCoupled) g = penalised(g, weight, t.penalty);
    const F m = moments[0] = flushed<kFlush, Real>(moments[0] * t.beta1 + g * t.rest1);
    F v = moments[1] = flushed<kFlush, Real, true>(moments[1] * t.beta2 + g * g * t.rest2);
    if constexpr (kAmsgrad) v = moments[2] = larger(moments[2], v);
    return {m, v};
  }

  template <class F, class Real>
  HALFSTEP_INLINE F direction(const Terms<Real>& t, Push<F> push) {
    // A first moment about to vanish moves no weight, so that the step is not subnormal.
    return zero_under(push.size, kSmallestMoment<Real> * Real(0x1P25)) /
           (Lanes<F>::sqrt(push.spread) * t.correction2 + t.eps);
  }
};

}  // namespace halfstep::math
