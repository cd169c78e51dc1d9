// Lion (Chen et al., "Symbolic Discovery of Optimization Algorithms").
#pragma once

#include "math/rule.h"

namespace halfstep::math {

struct Lion : Formula {
  static constexpr const char* kRule = "lion";
  static constexpr int kMoments = 1;
  static constexpr const char* kNames[] = {"exp_avg"};

  template <class Real>
  struct Terms {
    Real beta1, rest1, beta2, rest2, decay, step_size;
  };

  template <class Real>
  HALFSTEP_INLINE Terms<Real> terms(const Hyperparameters& h, i64 /*step*/) {
    return {Real(h.beta1),
            Real(1 - h.beta1),
            Real(h.beta2),
            Real(1 - h.beta2),
            Real(1 - h.lr * h.weight_decay),
            Real(h.lr)};
  }

  template <bool kFlush, class F, class Real>
  HALFSTEP_INLINE Push<F> advance(const Terms<Real>& t, F g, F /*weight*/, F* moments) {
    const F blend = moments[0] * t.beta1 + g * t.rest1;
    moments[0] = flushed<kFlush, Real>(moments[0] * t.beta2 + g * t.rest2);
    const F one = F{} + Real(1);
    return {blend > Real(0) ? one : (blend < Real(0) ? -one : F{}), F{}};
  }
};

}  // namespace halfstep::math
