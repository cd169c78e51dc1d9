// One read-modify-write of a scalar or a vector of elements: the body of every update kernel.
// It has three stages, so that a kernel can overlap a slow middle one with the others.
#pragma once

#include <type_traits>

#include "math/elementwise.h"
#include "math/master.h"
#include "math/rule.h"

namespace halfstep::math {

/// The same for all elements of one parameter in one step.
template <class Rule, class Real>
struct Coefficients {
  Factor<Real> multiplier;  ///< Unscales and clips.
  typename Rule::template Terms<Real> terms;
};

/// `step` counts this update, from 1.
template <class Rule, class Real>
HALFSTEP_INLINE Coefficients<Rule, Real> coefficients(const Hyperparameters& h, double multiplier,
                                                      i64 step) {
  return {factor_of<Real>(h.maximize ? -multiplier : multiplier),
          Rule::template terms<Real>(h, step)};
}

/// The usual gradients have kernels of their own. Others are first made `Real`, which spares
/// compiling each formula for all pairs of types.
template <class Weight, class Gradient>
inline constexpr bool kIsUsual =
    std::is_same_v<Gradient, Weight> || std::is_same_v<Gradient, typename Master<Weight>::Real>;

template <class Weight, class Gradient>
struct Operands {
  using Real = typename Master<Weight>::Real;

  const Gradient* gradient;
  Weight* weight;
  typename Master<Weight>::Extra* extra;
  Real* moments[kMostMoments];
};

template <class F, class Weight, class Gradient>
HALFSTEP_INLINE F weight_at(const Operands<Weight, Gradient>& x, i64 i) {
  using M = Master<Weight>;
  return M::template load<F>(x.weight + i, M::kHasExtra ? x.extra + i : nullptr);
}

template <class F, class Rule, class Real, class... Types>
HALFSTEP_INLINE Push<F> advance_at(const Coefficients<Rule, Real>& c, const Operands<Types...>& x,
                                   i64 i) {
  using L = Lanes<F>;
  F moments[kMostMoments] = {};
  for (int k = 0; k < Rule::kMoments; ++k) moments[k] = L::load(x.moments[k] + i);
  F weight{};
  if constexpr (Rule::kReadsWeight) weight = weight_at<F>(x, i);
  const Push<F> push = Rule::template advance<true>(
      c.terms, times(L::load(x.gradient + i), c.multiplier), weight, moments);
  for (int k = 0; k < Rule::kMoments; ++k) L::store(x.moments[k] + i, moments[k]);
  return push;
}

template <class F, class Rule, class Real, class Weight, class Gradient>
HALFSTEP_INLINE void move_at(const Coefficients<Rule, Real>& c, const Operands<Weight, Gradient>& x,
                             i64 i, F direction) {
  using M = Master<Weight>;
  M::store(x.weight + i, M::kHasExtra ? x.extra + i : nullptr,
           weight_at<F>(x, i) * c.terms.decay - direction * c.terms.step_size);
}

template <class F, class Rule, class Real, class... Types>
HALFSTEP_INLINE void update_at(const Coefficients<Rule, Real>& c, const Operands<Types...>& x,
                               i64 i) {
  move_at(c, x, i, Rule::direction(c.terms, advance_at<F>(c, x, i)));
}

}  // namespace halfstep::math
