// One read-modify-write of a scalar or a vector of elements: the body of every update kernel.
#pragma once

#include "math/adamw.h"
#include "math/master.h"

namespace halfstep::math {

template <class Weight, class Gradient>
struct Operands {
  using Real = typename Master<Weight>::Real;

  const Gradient* gradient;
  Weight* weight;
  typename Master<Weight>::Extra* extra;
  Real* exp_avg;
  Real* exp_avg_sq;
};

template <class F, class Real, class... Types>
HALFSTEP_INLINE void update_moments_at(const Coefficients<Real>& c, const Operands<Types...>& x,
                                       i64 i) {
  using L = Lanes<F>;
  F m = L::load(x.exp_avg + i);
  F v = L::load(x.exp_avg_sq + i);
  update_moments(c, L::load(x.gradient + i), m, v);
  L::store(x.exp_avg + i, m);
  L::store(x.exp_avg_sq + i, v);
}

template <class F, class Real, class... Types>
HALFSTEP_INLINE F direction_at(const Coefficients<Real>& c, const Operands<Types...>& x, i64 i) {
  return direction(c, Lanes<F>::load(x.exp_avg + i), Lanes<F>::load(x.exp_avg_sq + i));
}

template <class F, class Real, class Weight, class Gradient>
HALFSTEP_INLINE void move_at(const Coefficients<Real>& c, const Operands<Weight, Gradient>& x,
                             i64 i, F direction) {
  using M = Master<Weight>;
  auto* extra = M::kHasExtra ? x.extra + i : nullptr;
  M::store(x.weight + i, extra, moved(c, M::template load<F>(x.weight + i, extra), direction));
}

template <class F, class Real, class... Types>
HALFSTEP_INLINE void update_at(const Coefficients<Real>& c, const Operands<Types...>& x, i64 i) {
  update_moments_at<F>(c, x, i);
  move_at(c, x, i, direction_at<F>(c, x, i));
}

}  // namespace halfstep::math
