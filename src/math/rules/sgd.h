// Stochastic gradient descent, with momentum, dampening and Nesterov's look ahead as in torch.
#pragma once

#include "math/rule.h"

namespace halfstep::math {

template <bool kMomentum>
struct Sgd : Formula {
  static constexpr const char* kRule = "sgd";
  static constexpr int kMoments = kMomentum ? 1 : 0;
  static constexpr const char* kNames[] = {"momentum_buffer"};
  static constexpr bool kReadsWeight = true;

  static constexpr bool suits(const Hyperparameters& h) { return (h.momentum != 0) == kMomentum; }

  template <class Real>
  struct Terms {
    Real momentum, rest, penalty, decay, step_size;
    bool nesterov;
  };

  /// The first gradient enters the buffer undamped.
  template <class Real>
  HALFSTEP_INLINE Terms<Real> terms(const Hyperparameters& h, i64 step) {
    return {Real(h.momentum),     Real(step == 1 ? 1 : 1 - h.dampening),
            Real(h.weight_decay), Real(1),
            Real(h.lr),           h.nesterov};
  }

  template <bool kFlush, class F, class Real>
  HALFSTEP_INLINE Push<F> advance(const Terms<Real>& t, F g, F weight, F* moments) {
    g = penalised(g, weight, t.penalty);
    if constexpr (kMomentum) {
      moments[0] = flushed<kFlush, Real>(moments[0] * t.momentum + g * t.rest);
      g = t.nesterov ? g + moments[0] * t.momentum : moments[0];
    }
    return {g, F{}};
  }
};

}  // namespace halfstep::math
