// The part of kernels.cpp that updates in the exact format.
#pragma once

#include HALFSTEP_VECTOR_HEADER
#include "backend/cpu/kernels.h"
#include "backend/cpu/pairs.h"
#include "backend/cpu/prefetch.h"
#include "math/formulas.h"
#include "math/update.h"

namespace halfstep::cpu {
namespace {

/// The elements in a cache line of a 16-bit type.
constexpr i64 kStride = kLine / 2;

template <Cache kCache, class Rule, class Weight, class Gradient>
HALFSTEP_INLINE void prefetch_into(const math::Operands<Weight, Gradient>& x, i64 i) {
  constexpr i64 kAhead = kCache == kFirstLevel ? kNearElements : kAheadElements;
  prefetch<kCache>(x.gradient + i, kAhead, kStride);
  prefetch<kCache>(x.weight + i, kAhead, kStride);
  if constexpr (math::Master<Weight>::kHasExtra) prefetch<kCache>(x.extra + i, kAhead, kStride);
  for (int k = 0; k < Rule::kMoments; ++k) prefetch<kCache>(x.moments[k] + i, kAhead, kStride);
}

template <class Rule, class... Types>
HALFSTEP_INLINE void prefetch_all(const math::Operands<Types...>& x, i64 i, bool near) {
  near ? prefetch_into<kFirstLevel, Rule>(x, i) : prefetch_into<kSecondLevel, Rule>(x, i);
}

/// A square root and a division have more latency than the processor can hide: it runs out of room
/// for the operations that wait on them. So each stage runs a few vectors behind the one before it,
/// and finds its inputs ready.
template <class Rule, class... Types>
HALFSTEP_INLINE void update_in_stages(const math::AfterShift<Rule, float>& c,
                                      const math::Operands<Types...>& x, i64 count, bool near) {
  constexpr i64 kLag = kWidth < 8 ? kStride : 4 * kWidth;
  // Reload the moments just stored: a second copy would crowd the processor's store queue.
  const auto stored_update = [&](i64 i) __attribute__((always_inline)) {
    Floats moments[math::kMostMoments];
    for (int k = 0; k < Rule::kMoments; ++k) moments[k] = Vector::load(x.moments[k] + i);
    return Rule::update_of(c.terms, moments);
  };
  Floats directions[kLag / kWidth];
  const auto stages = [&](i64 i, Floats& direction, bool first, bool second, bool third)
                          __attribute__((always_inline)) {
                            if (third) math::move_at(c, x, i - 2 * kLag, direction);
                            if (second)
                              direction = Rule::direction(c.terms, stored_update(i - kLag));
                            if (first) math::advance_at<Floats>(c, x, i);
                          };
  for (i64 i = 0; i < count + 2 * kLag; i += kWidth) {
    if (i == 2 * kLag) {
      for (; i + kLag <= count; i += kLag) {
#pragma GCC unroll 16
        for (i64 v = 0; v < kLag; v += kWidth) {
          if (v % kStride == 0) prefetch_all<Rule>(x, i + v, near);
          stages(i + v, directions[v / kWidth], true, true, true);
        }
      }
    }
    stages(i, directions[static_cast<u64>(i) % kLag / kWidth], i < count,
           i >= kLag && i < count + kLag, i >= 2 * kLag);
  }
}

template <class Rule, class Weight, class Gradient>
__attribute__((noinline)) void update_as(const UpdateArgs& run, const Gradient* gradient, i64 first,
                                         i64 count) {
  using Master = math::Master<Weight>;
  using Real = typename Master::Real;
  const auto c =
      math::after_shift(math::coefficients<Rule, Real>(*run.settings, run.multiplier, run.step));
  math::Operands<Weight, Gradient> x{gradient, static_cast<Weight*>(run.weight) + first, {}, {}};
  if (Master::kHasExtra) x.extra = static_cast<typename Master::Extra*>(run.extra) + first;
  for (int k = 0; k < Rule::kMoments; ++k) {
    x.moments[k] = static_cast<Real*>(run.moments[k]) + first;
  }
  [[maybe_unused]] const bool near = run.fetch_near;
  i64 i = 0;
  if constexpr (std::is_same_v<Real, float> && Rule::kSlow) {
    i = count - count % kWidth;
    update_in_stages(c, x, i, near);
  } else if constexpr (std::is_same_v<Real, float>) {
    for (; i + kWidth <= count; i += kWidth) {
      if (i % kStride == 0) prefetch_all<Rule>(x, i, near);
      math::update_at<Floats>(c, x, i);
    }
  }
#pragma GCC unroll 1
  for (; i < count; ++i) {
    // Keeps the compiler from making vector code for fewer elements than a vector has.
    if constexpr (std::is_same_v<Real, float>) asm("" : "+r"(i));
    math::update_at<Real>(c, x, i);
  }
}

template <class Weight, class Gradient>
void update_range(const UpdateArgs& run, const Gradient* gradient, i64 first, i64 count) {
  math::Formulas::for_each([&]<class Rule>(Rule, int number) {
    if constexpr (math::kIsFused<Rule>) {
      if (number == run.formula) update_as<Rule, Weight>(run, gradient, first, count);
    }
  });
}

/// Converts gradients to `Real`, and applies the multiplier's shift.
template <class Real, class Gradient>
__attribute__((noinline)) void stage_gradients(const Gradient* from, i64 count, Real shift,
                                               Real* to) {
  i64 i = 0;
  if constexpr (std::is_same_v<Real, float>) {
    for (; i + kWidth <= count; i += kWidth) {
      if (i % kStride == 0) prefetch(from + i, 2 * kAheadElements, kStride);
      Vector::store(to + i, Vector::load(from + i) * shift);
    }
  }
#pragma GCC unroll 1
  for (; i < count; ++i) to[i] = math::Lanes<Real>::load(from + i) * shift;
}

template <class Weight, class Gradient>
void update_typed(const UpdateArgs& run) {
  using Real = typename math::Master<Weight>::Real;
  const auto* gradient = static_cast<const Gradient*>(run.gradient.data);
  const Real shift = math::factor_of<Real>(run.multiplier).shift;
  if constexpr (math::kIsUsual<Weight, Gradient>) {
    if (shift == 1) return update_range<Weight>(run, gradient, 0, run.gradient.count);
  }
  Real wide[math::kBlock];
  for (i64 first = 0; first < run.gradient.count; first += math::kBlock) {
    const i64 count = smaller(math::kBlock, run.gradient.count - first);
    stage_gradients(gradient + first, count, shift, wide);
    update_range<Weight>(run, +wide, first, count);
  }
}

inline void update_exact(const UpdateArgs& run) {
  math::with_element(run.weight_dtype, [&]<class Weight>(Weight) {
    math::with_element(run.gradient.dtype,
                       [&]<class Gradient>(Gradient) { update_typed<Weight, Gradient>(run); });
  });
}

}  // namespace
}  // namespace halfstep::cpu
