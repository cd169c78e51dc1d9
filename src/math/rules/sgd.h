// Stochastic gradient descent, as in torch:
//
//   g = g + weight_decay * w
//   b = momentum * b + (1 - dampening) * g  with a momentum. At first, b = g
//   g = g + momentum * b                    with nesterov. Otherwise, g = b
//   w = w - lr * g
#pragma once

#include "math/rule.h"

namespace halfstep::math {

template <bool kMomentum>
struct Sgd : Formula {
  static constexpr const char* kRule = "sgd";
  /// Only Muon's second pass sets `cautious`.
  enum Own : u8 { momentum, dampening, nesterov, cautious };
  static constexpr Setting kSettings[] = {
      learning_rate(1e-3),
      weight_decay(0),
      kMaximize,
      {"momentum", 0, Values::size, &Hyperparameters::momentum},
      {"dampening", 0, Values::fraction, &Hyperparameters::dampening},
      {"nesterov", 0, Values::flag, nullptr, &Hyperparameters::nesterov}};
  static constexpr StateSlot kState[] = {{"momentum_buffer"}};

  static constexpr int kMoments = kMomentum ? 1 : 0;
  static constexpr bool kReadsWeight = true;

  static constexpr bool suits(const Settings& s) { return (s.own[momentum] != 0) == kMomentum; }

  static constexpr const char* objection(const Settings& s) {
    const bool fits = s.own[nesterov] == 0 || (s.own[momentum] > 0 && s.own[dampening] == 0);
    return fits ? nullptr : "Nesterov momentum requires a momentum and zero dampening";
  }

  template <class Real>
  struct Terms {
    Real momentum, rest, penalty, decay, step_size;
    bool nesterov, cautious;
  };

  template <class Real>
  HALFSTEP_INLINE Terms<Real> terms(const Settings& s, i64 step) {
    return {Real(s.own[momentum]),
            Real(step == 1 ? 1 : 1 - s.own[dampening]),
            Real(s.weight_decay),
            Real(1),
            Real(s.lr),
            s.own[nesterov] != 0,
            s.own[cautious] != 0};
  }

  template <bool kFlush, class F, class Real>
  HALFSTEP_INLINE ElementUpdate<F> advance(const Terms<Real>& t, F g, F weight, F* moments) {
    const F decayed = penalised(g, weight, t.penalty);
    g = !kMomentum && t.cautious ? cautiously<Real>(g, weight, decayed, g) : decayed;
    if constexpr (kMomentum) {
      moments[0] = flushed<kFlush, Real>(averaged(moments[0], t.momentum, g, t.rest));
      g = t.nesterov ? multiply_add(moments[0], t.momentum, g) : moments[0];
    }
    return {g, F{}};
  }
};

}  // namespace halfstep::math
