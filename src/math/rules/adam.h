// Adam (Kingma and Ba), AdamW (Loshchilov and Hutter) and AMSGrad (Reddi et al.), as torch
// arranges them. At step t:
//
//   g = g + weight_decay * w         with coupled_decay, which is Adam
//   w = w * (1 - lr * weight_decay)  otherwise, which is AdamW
//   m = beta1 * m + (1 - beta1) * g
//   v = beta2 * v + (1 - beta2) * g^2
//   w = w - lr * m / (1 - beta1^t) / (sqrt(v / (1 - beta2^t)) + eps)
//
// With amsgrad, the last line takes the largest v so far.
#pragma once

#include "math/power.h"
#include "math/rule.h"

namespace halfstep::math {

inline constexpr Setting kEps{"eps",   1e-8,           Values::size, &Hyperparameters::eps,
                              nullptr, "epsilon value"};

/// Division by the root of a bias-corrected mean of squares, plus eps.
template <class Real>
struct RootDivisor {
  Real correction, eps;

  HALFSTEP_INLINE RootDivisor of(double beta2, double eps, i64 step) {
    const double correction = 1 / Lanes<double>::sqrt(1 - integer_power(beta2, step));
    // An eps under the root of a flushed second moment would let the update blow up.
    const double least_eps = Lanes<double>::sqrt(kSmallestMoment<Real>) * correction;
    return {Real(correction), Real(larger(eps, least_eps))};
  }

  template <class F>
  HALFSTEP_INLINE F divide(ElementUpdate<F> update, const RootDivisor& by) {
    return update.size / multiply_add(Lanes<F>::sqrt(update.variance), by.correction, by.eps);
  }
};

/// Only the general formulas have coupled or cautious decay, so that plain AdamW pays nothing.
template <bool kGeneral, bool kAmsgrad>
struct Adam : Formula {
  static constexpr const char* kRule = "adamw";
  enum Own : u8 { beta1, beta2, eps, amsgrad, coupled_decay, cautious };
  static constexpr Setting kSettings[] = {
      learning_rate(1e-3),
      weight_decay(1e-2),
      kMaximize,
      {"beta1", 0.9, Values::beta, &Hyperparameters::beta1},
      {"beta2", 0.999, Values::beta, &Hyperparameters::beta2},
      kEps,
      {"amsgrad", 0, Values::flag, nullptr, &Hyperparameters::amsgrad},
      {"coupled_decay", 0, Values::flag, nullptr, &Hyperparameters::coupled_decay, nullptr,
       "decoupled_weight_decay"},
      kCautiousDecay};
  // AMSGrad's maximum is never quantised, since it would keep every upward rounding error.
  static constexpr StateSlot kState[] = {
      {"exp_avg"}, {"exp_avg_sq", Quantise::as_square}, {"max_exp_avg_sq", Quantise::never}};

  static constexpr int kMoments = kAmsgrad ? 3 : 2;
  static constexpr bool kReadsWeight = kGeneral;
  static constexpr bool kMayBeCautious = kGeneral;
  static constexpr bool kSlow = true;

  static constexpr bool suits(const Settings& s) {
    return (s.own[amsgrad] != 0) == kAmsgrad &&
           (kGeneral || s.own[coupled_decay] + s.own[cautious] == 0 || s.weight_decay == 0);
  }

  static constexpr const char* objection(const Settings& s) {
    const bool fits = s.own[coupled_decay] == 0 || s.own[cautious] == 0;
    return fits ? nullptr : "cautious_decay needs decoupled weight decay";
  }

  template <class Real>
  struct Terms {
    Real beta1, rest1, beta2, rest2, penalty, decay, step_size;
    RootDivisor<Real> divisor;
    bool cautious;
  };

  template <class Real>
  HALFSTEP_INLINE Terms<Real> terms(const Settings& s, i64 step) {
    const bool coupled = s.own[coupled_decay] != 0;
    return {Real(s.own[beta1]),
            Real(1 - s.own[beta1]),
            Real(s.own[beta2]),
            Real(1 - s.own[beta2]),
            Real(coupled ? s.weight_decay : 0),
            Real(coupled ? 1 : 1 - s.lr * s.weight_decay),
            Real(s.lr / (1 - integer_power(s.own[beta1], step))),
            RootDivisor<Real>::of(s.own[beta2], s.own[eps], step),
            s.own[cautious] != 0};
  }

  template <bool kFlush, class F, class Real>
  HALFSTEP_INLINE ElementUpdate<F> advance(const Terms<Real>& t, F g, F weight, F* moments) {
    if constexpr (kGeneral) g = penalised(g, weight, t.penalty);
    moments[0] = flushed<kFlush, Real>(averaged(moments[0], t.beta1, g, t.rest1));
    moments[1] = flushed<kFlush, Real, true>(averaged_square(moments[1], t.beta2, g, t.rest2));
    if constexpr (kAmsgrad) moments[2] = larger(moments[2], moments[1]);
    return update_of(t, moments);
  }

  template <class F, class Real>
  HALFSTEP_INLINE ElementUpdate<F> update_of(const Terms<Real>& /*terms*/, const F* moments) {
    return {moments[0], moments[kMoments - 1]};
  }

  template <class F, class Real>
  HALFSTEP_INLINE F direction(const Terms<Real>& t, ElementUpdate<F> update) {
    return RootDivisor<Real>::divide(update, t.divisor);
  }
};

}  // namespace halfstep::math
