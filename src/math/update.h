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

template <class F, class Weight, class Gradient, class Real>
HALFSTEP_INLINE void update_at(const Coefficients<Real>& c, const Operands<Weight, Gradient>& x,
                               i64 i) {
  using L = Lanes<F>;
  using M = Master<Weight>;
  auto* extra = M::kHasExtra ? x.extra + i : nullptr;
  F m = L::load(x.exp_avg + i);
  F v = L::load(x.exp_avg_sq + i);
  const F master = M::template load<F>(x.weight + i, extra);
  M::store(x.weight + i, extra, adamw(c, master, L::load(x.gradient + i), m, v));
  L::store(x.exp_avg + i, m);
  L::store(x.exp_avg_sq + i, v);
}

}  // namespace halfstep::math
