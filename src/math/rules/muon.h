// The first of Muon's two passes (Jordan et al., 2024), as torch arranges it:
//
//   m = momentum * m + (1 - momentum) * g
//   u = momentum * m + (1 - momentum) * g  with nesterov. Otherwise, u = m
//
// It writes u where other formulas have the weight. src/muon orthogonalises u, and the second pass
// is SGD on the result: w = w * (1 - lr * weight_decay) - lr * scale * orthogonalised(u).
#pragma once

#include "math/rule.h"

namespace halfstep::math {

struct Muon : Formula {
  static constexpr const char* kRule = "muon";
  enum Own : u8 { momentum, nesterov, eps, cautious };
  static constexpr Setting kSettings[] = {
      learning_rate(1e-3),
      weight_decay(0.1),
      kMaximize,
      {"momentum", 0.95, Values::size, &Hyperparameters::momentum},
      {"nesterov", 1, Values::flag, nullptr, &Hyperparameters::nesterov},
      {"eps", 1e-7, Values::size, &Hyperparameters::eps, nullptr, "epsilon value"},
      kCautiousDecay};
  static constexpr StateSlot kState[] = {{"momentum_buffer"}};
  static constexpr int kMoments = 1;
  static constexpr UpdateTraits kUpdate{.whole_tensors = true, .matrices = true};

  static constexpr const char* objection(const Settings& s) {
    return s.own[momentum] <= 1 ? nullptr : "Muon needs a momentum of at most 1";
  }

  template <class Real>
  struct Terms {
    Real momentum, rest;
    bool nesterov;
  };

  template <class Real>
  HALFSTEP_INLINE Terms<Real> terms(const Settings& s, i64 /*step*/) {
    return {Real(s.own[momentum]), Real(1 - s.own[momentum]), s.own[nesterov] != 0};
  }

  template <bool kFlush, class F, class Real>
  HALFSTEP_INLINE ElementUpdate<F> advance(const Terms<Real>& t, F g, F /*weight*/, F* moments) {
    moments[0] = flushed<kFlush, Real>(averaged(moments[0], t.momentum, g, t.rest));
    return {t.nesterov ? averaged(moments[0], t.momentum, g, t.rest) : moments[0], F{}};
  }
};

}  // namespace halfstep::math
