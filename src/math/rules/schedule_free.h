// Schedule-free AdamW (Defazio et al., "The Road Less Scheduled"). The weight y lies between the
// iterate z and its weighted average x, which is what to evaluate. At step t:
//
//   v = beta2 * v + (1 - beta2) * g^2
//   d = g / (sqrt(v / (1 - beta2^t)) + eps) + weight_decay * y
//   z = z - lr * d
//   x = (1 - c) * x + c * z
//   y = beta1 * x + (1 - beta1) * z
//
// c is this step's share of all steps' t^r * (the largest lr so far)^weight_lr_power, and lr grows
// linearly over `warmup_steps`. x is not stored, since y and z give it.
#pragma once

#include "math/rules/adam.h"

namespace halfstep::math {

struct ScheduleFree : Formula {
  static constexpr const char* kRule = "schedule_free";
  enum Own : u8 { beta1, beta2, eps, warmup_steps, r, lr_power, k, lr_max, weight_sum };
  static constexpr Setting kSettings[] = {learning_rate(2.5e-3),
                                          weight_decay(0),
                                          kMaximize,
                                          {"beta1", 0.9, Values::beta, &Hyperparameters::beta1},
                                          {"beta2", 0.999, Values::beta, &Hyperparameters::beta2},
                                          kEps,
                                          {"warmup_steps", 0, Values::size},
                                          {"r", 0, Values::size},
                                          {"weight_lr_power", 2, Values::size},
                                          {"k", 0, Values::size},
                                          {"lr_max", 0, Values::size},
                                          {"weight_sum", 0, Values::size}};
  // The last holds y while the model has x. No step uses it.
  static constexpr StateSlot kState[] = {{"z", Quantise::never, Start::weight},
                                         {"exp_avg_sq", Quantise::as_square},
                                         {"train_master", Quantise::never}};
  static constexpr int kMoments = 2;
  static constexpr bool kReadsWeight = true;
  static constexpr UpdateTraits kUpdate{.progresses = true};

  struct Stride {
    double count, lr, lr_max, weight;
  };

  HALFSTEP_INLINE Stride stride(const Settings& s) {
    const double count = smaller(s.own[k] + 1, 0x1P53);
    const double lr = s.own[k] < s.own[warmup_steps] ? s.lr * (count / s.own[warmup_steps]) : s.lr;
    const double largest = larger(lr, s.own[lr_max]);
    const double weight = power(count, s.own[r]) * power(largest, s.own[lr_power]);
    return {count, lr, largest, weight};
  }

  static void progress(Settings& s) {
    const Stride taken = stride(s);
    s.own[k] = taken.count;
    s.own[lr_max] = taken.lr_max;
    s.own[weight_sum] = smaller<double>(s.own[weight_sum] + taken.weight, 0x1P127);
  }

  template <class Real>
  struct Terms {
    Real beta2, rest2, penalty, share, z_rate, y_rate, decay, step_size;
    RootDivisor<Real> divisor;
  };

  template <class Real>
  HALFSTEP_INLINE Terms<Real> terms(const Settings& s, i64 /*step*/) {
    const Stride now = stride(s);
    const double share = now.weight / (s.own[weight_sum] + now.weight);
    return {Real(s.own[beta2]),
            Real(1 - s.own[beta2]),
            Real(s.weight_decay),
            Real(share),
            Real(-now.lr),
            Real(now.lr * (1 - s.own[beta1] * (1 - share))),
            Real(1),
            Real(1),
            RootDivisor<Real>::of(s.own[beta2], s.own[eps], static_cast<i64>(now.count))};
  }

  template <bool kFlush, class F, class Real>
  HALFSTEP_INLINE ElementUpdate<F> advance(const Terms<Real>& t, F g, F weight, F* moments) {
    moments[1] = flushed<kFlush, Real, true>(averaged_square(moments[1], t.beta2, g, t.rest2));
    const F d = penalised(RootDivisor<Real>::divide(ElementUpdate<F>{g, moments[1]}, t.divisor),
                          weight, t.penalty);
    const F descent = multiply_add(d, t.y_rate, (weight - moments[0]) * t.share);
    moments[0] = multiply_add(d, t.z_rate, moments[0]);
    return {descent, F{}};
  }
};

}  // namespace halfstep::math
