// AdEMAMix (Pagliardini et al., "The AdEMAMix Optimizer: Better, Faster, Older"). At step t:
//
//   m = beta1 * m + (1 - beta1) * g
//   v = beta2 * v + (1 - beta2) * g^2
//   s = beta3 * s + (1 - beta3) * g
//   w = w * (1 - lr * weight_decay)
//   w = w - lr * (m / (1 - beta1^t) + alpha * s) / (sqrt(v / (1 - beta2^t)) + eps)
//
// Over the first t_alpha_beta3 steps, alpha grows linearly from 0, and the half-life of s grows
// linearly from that of beta1 to that of beta3.
#pragma once

#include "math/rules/adam.h"

namespace halfstep::math {

struct AdEMAMix : Formula {
  static constexpr const char* kRule = "ademamix";
  enum Own : u8 { beta1, beta2, beta3, eps, alpha, warm_up, cautious };
  static constexpr Setting kSettings[] = {learning_rate(1e-3),
                                          weight_decay(0),
                                          kMaximize,
                                          {"beta1", 0.9, Values::beta, &Hyperparameters::beta1},
                                          {"beta2", 0.999, Values::beta, &Hyperparameters::beta2},
                                          {"beta3", 0.9999, Values::beta},
                                          kEps,
                                          {"alpha", 5, Values::size},
                                          {"t_alpha_beta3", 0, Values::size_or_none},
                                          kCautiousDecay};
  static constexpr StateSlot kState[] = {
      {"exp_avg"}, {"exp_avg_sq", Quantise::as_square}, {"exp_avg_slow"}};
  static constexpr int kMoments = 3;
  static constexpr bool kSlow = true;
  static constexpr bool kMayBeCautious = true;

  template <class Real>
  struct Terms {
    Real beta1, rest1, beta2, rest2, rest3, mix, decay, step_size;
    RootDivisor<Real> divisor;
    bool cautious;
  };

  /// The number of steps in which a moment with this beta halves.
  HALFSTEP_INLINE double half_life(double beta) { return -1 / log2_of(larger(beta, 0x1P-900)); }

  template <class Real>
  HALFSTEP_INLINE Terms<Real> terms(const Settings& s, i64 step) {
    double warmed = 1;
    double slow_beta = s.own[beta3];
    if (static_cast<double>(step) < s.own[warm_up]) {
      warmed = static_cast<double>(step) / s.own[warm_up];
      const double life = (1 - warmed) * half_life(s.own[beta1]) + warmed * half_life(slow_beta);
      slow_beta = smaller(exp2_of(-1 / life), slow_beta);
    }
    const double correction = 1 - integer_power(s.own[beta1], step);
    return {Real(s.own[beta1]),
            Real(1 - s.own[beta1]),
            Real(s.own[beta2]),
            Real(1 - s.own[beta2]),
            Real(1 - slow_beta),
            Real(warmed * s.own[alpha] * correction),
            Real(1 - s.lr * s.weight_decay),
            Real(s.lr / correction),
            RootDivisor<Real>::of(s.own[beta2], s.own[eps], step),
            s.own[cautious] != 0};
  }

  template <bool kFlush, class F, class Real>
  HALFSTEP_INLINE ElementUpdate<F> advance(const Terms<Real>& t, F g, F /*weight*/, F* moments) {
    moments[0] = flushed<kFlush, Real>(averaged(moments[0], t.beta1, g, t.rest1));
    moments[1] = flushed<kFlush, Real, true>(averaged_square(moments[1], t.beta2, g, t.rest2));
    // A float32 beta3 of 0.9999 would keep only three digits of its distance from 1.
    moments[2] = flushed<kFlush, Real>(multiply_add(g - moments[2], t.rest3, moments[2]));
    return update_of(t, moments);
  }

  template <class F, class Real>
  HALFSTEP_INLINE ElementUpdate<F> update_of(const Terms<Real>& t, const F* moments) {
    return {multiply_add(moments[2], t.mix, moments[0]), moments[1]};
  }

  template <class F, class Real>
  HALFSTEP_INLINE F direction(const Terms<Real>& t, ElementUpdate<F> update) {
    return RootDivisor<Real>::divide(update, t.divisor);
  }
};

}  // namespace halfstep::math
