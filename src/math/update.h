// One read-modify-write of a scalar or a vector of elements: the body of every update kernel.
// It has three stages, so that a kernel can overlap a slow middle one with the others.
#pragma once

#include <type_traits>

#include "math/elementwise.h"
#include "math/master.h"
#include "math/rule.h"

namespace halfstep::math {

/// The values that are the same for all elements of one parameter in one step.
template <class Rule, class Real, class Multiplier = Factor<Real>>
struct Coefficients {
  Multiplier multiplier;  ///< Unscales and clips.
  typename Rule::template Terms<Real> terms;
  bool is_first;
};

/// For a kernel that spares a multiplication, and applies the rare shift to the gradients first.
template <class Rule, class Real>
using AfterShift = Coefficients<Rule, Real, Real>;

template <class Rule, class Real>
HALFSTEP_INLINE AfterShift<Rule, Real> after_shift(const Coefficients<Rule, Real>& c) {
  return {c.multiplier.rest, c.terms, c.is_first};
}

/// `step` counts this update, from 1.
template <class Rule, class Real>
HALFSTEP_INLINE Coefficients<Rule, Real> coefficients(const Settings& settings, double multiplier,
                                                      i64 step) {
  return {factor_of<Real>(settings.maximize != 0 ? -multiplier : multiplier),
          Rule::template terms<Real>(settings, step), step == 1};
}

/// The first stage of every kernel, from a gradient as it is stored.
template <bool kFlush, class Rule, class Real, class Multiplier, class F>
HALFSTEP_INLINE ElementUpdate<F> advance(const Coefficients<Rule, Real, Multiplier>& c, F gradient,
                                         F weight, F* moments) {
  for_each_moment<Rule>([&]<class M>(M) {
    static_assert(Rule::kReadsWeight || !M::kStartsAsWeight);
    if (M::kStartsAsWeight && c.is_first) moments[M::kIndex] = weight;
  });
  return Rule::template advance<kFlush>(c.terms, times(gradient, c.multiplier), weight, moments);
}

/// The last stage of every kernel: the new master weight.
template <class Rule, class Real, class Multiplier, class F>
HALFSTEP_INLINE F apply(const Coefficients<Rule, Real, Multiplier>& c, F weight, F direction) {
  if constexpr (kWritesDirection<Rule>) {
    return direction;
  } else {
    F decayed = weight * c.terms.decay;
    if constexpr (Rule::kMayBeCautious) {
      if (c.terms.cautious) decayed = cautiously<Real>(direction, weight, decayed, weight);
    }
    return multiply_add(direction, -c.terms.step_size, decayed);
  }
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

template <class F, class Rule, class Real, class Multiplier, class... Types>
HALFSTEP_INLINE ElementUpdate<F> advance_at(const Coefficients<Rule, Real, Multiplier>& c,
                                            const Operands<Types...>& x, i64 i) {
  using L = Lanes<F>;
  F moments[kMostMoments] = {};
  for (int k = 0; k < Rule::kMoments; ++k) moments[k] = L::load(x.moments[k] + i);
  F weight{};
  if constexpr (Rule::kReadsWeight) weight = weight_at<F>(x, i);
  const auto update = math::advance<true>(c, L::load(x.gradient + i), weight, moments);
  for (int k = 0; k < Rule::kMoments; ++k) L::store(x.moments[k] + i, moments[k]);
  return update;
}

template <class F, class Rule, class Real, class Multiplier, class Weight, class Gradient>
HALFSTEP_INLINE void move_at(const Coefficients<Rule, Real, Multiplier>& c,
                             const Operands<Weight, Gradient>& x, i64 i, F direction) {
  using M = Master<Weight>;
  M::store(x.weight + i, M::kHasExtra ? x.extra + i : nullptr,
           math::apply(c, weight_at<F>(x, i), direction));
}

template <class F, class Rule, class Real, class Multiplier, class... Types>
HALFSTEP_INLINE void update_at(const Coefficients<Rule, Real, Multiplier>& c,
                               const Operands<Types...>& x, i64 i) {
  move_at(c, x, i, Rule::direction(c.terms, advance_at<F>(c, x, i)));
}

}  // namespace halfstep::math
