// Lion (Chen et al., "Symbolic Discovery of Optimization Algorithms"):
//
//   w = w * (1 - lr * weight_decay) - lr * sign(beta1 * m + (1 - beta1) * g)
//   m = beta2 * m + (1 - beta2) * g
#pragma once

#include "math/rule.h"

namespace halfstep::math {

struct Lion : Formula {
  static constexpr const char* kRule = "lion";
  enum Own : u8 { beta1, beta2, cautious };
  static constexpr Setting kSettings[] = {learning_rate(1e-4),
                                          weight_decay(0),
                                          kMaximize,
                                          {"beta1", 0.9, Values::beta, &Hyperparameters::beta1},
                                          {"beta2", 0.99, Values::beta, &Hyperparameters::beta2},
                                          kCautiousDecay};
  static constexpr StateSlot kState[] = {{"exp_avg"}};
  static constexpr int kMoments = 1;
  static constexpr bool kMayBeCautious = true;

  template <class Real>
  struct Terms {
    Real beta1, rest1, beta2, rest2, decay, step_size;
    bool cautious;
  };

  template <class Real>
  HALFSTEP_INLINE Terms<Real> terms(const Settings& s, i64 /*step*/) {
    return {Real(s.own[beta1]),     Real(1 - s.own[beta1]),          Real(s.own[beta2]),
            Real(1 - s.own[beta2]), Real(1 - s.lr * s.weight_decay), Real(s.lr),
            s.own[cautious] != 0};
  }

  template <bool kFlush, class F, class Real>
  HALFSTEP_INLINE ElementUpdate<F> advance(const Terms<Real>& t, F g, F /*weight*/, F* moments) {
    const F blend = averaged(moments[0], t.beta1, g, t.rest1);
    moments[0] = flushed<kFlush, Real>(averaged(moments[0], t.beta2, g, t.rest2));
    const F one = F{} + Real(1);
    return {blend > Real(0) ? one : (blend < Real(0) ? -one : F{}), F{}};
  }
};

}  // namespace halfstep::math
