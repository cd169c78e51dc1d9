// What an update rule is made of. A formula in math/rules/ derives from `Formula`, and gives:
//
//   kRule, kSettings, kState   the rule's name and its two tables, the same in all its formulas
//   kMoments, suits(settings)  how many of `kState` it uses, and whether it is for these settings
//   terms(settings, step)      what is the same for all elements, with `decay` and `step_size`
//   advance(...)               moves the moments on, and returns an ElementUpdate
//
// math/update.h turns these into the new weight.
#pragma once

#include <halfstep/options.h>

#include "core/portable.h"
#include "math/lanes.h"

namespace halfstep::math {

// The table of settings.

enum class Values : u8 {
  flag,
  size,          ///< Finite and at least 0.
  size_or_none,  ///< Like `size`, and Python's None is 0.
  fraction,      ///< From 0 to 1.
  beta,          ///< From 0 to under 1. A rule's betas are one list in Python and in a manifest.
};

/// A hyperparameter. One with neither `number` nor `flag` is looked up in `Hyperparameters::named`.
struct Setting {
  const char* name;
  double fallback;
  Values values;
  double Hyperparameters::* number = nullptr;
  bool Hyperparameters::* flag = nullptr;
  const char* title = nullptr;     ///< The name in torch's errors, if not "NAME value".
  const char* opposite = nullptr;  ///< torch's name for this flag's negation, if it has only that.
};

// Every table starts with these three.
inline constexpr Setting kMaximize{"maximize", 0, Values::flag, nullptr,
                                   &Hyperparameters::maximize};
constexpr Setting learning_rate(double fallback) {
  return {"lr", fallback, Values::size, &Hyperparameters::lr, nullptr, "learning rate"};
}
constexpr Setting weight_decay(double fallback) {
  return {"weight_decay", fallback, Values::size, &Hyperparameters::weight_decay};
}

/// For a rule with decoupled decay, whose formulas then have `kMayBeCautious`.
inline constexpr Setting kCautiousDecay{"cautious_decay", 0, Values::flag, nullptr,
                                        &Hyperparameters::cautious_decay};

/// One group's values, in the order of its rule's table. A flag is 0 or 1.
struct Settings {
  static constexpr int kMostOwn = 9;

  double lr = 0;
  double weight_decay = 0;
  double maximize = 0;
  double own[kMostOwn] = {};
};

// The table of state.

inline constexpr int kMostMoments = 3;

/// How an array of state is stored at low precision.
enum class Quantise : u8 { with_sign, as_square, never };
enum class Start : u8 { zero, weight };

struct StateSlot {
  const char* name;
  Quantise quantise = Quantise::with_sign;
  Start start = Start::zero;  ///< A formula that starts from the weight needs `kReadsWeight`.
};

/// The traits of a rule's update that the optimizer must know.
struct UpdateTraits {
  bool fused = true;           ///< Otherwise the caller updates, from a float32 gradient.
  bool whole_tensors = false;  ///< ZeRO may not split a parameter.
  bool whole_master = false;   ///< A bfloat16 weight has a float32 master, and no remainder.
  /// The formula is only a first pass: it writes its direction in place of a weight, rounded to
  /// nearest, and has no `decay` or `step_size`.
  bool matrices = false;
  bool progresses = false;  ///< Each step that is taken changes the settings, by `progress`.
};

// The formula.

/// Moments under this become zero: subnormals are slow, and would never decay away. It is twice
/// the smallest normal number, so that a moment times its beta is not subnormal either.
template <class Real>
inline constexpr Real kSmallestMoment = sizeof(Real) == 4 ? Real(0x1P-125) : Real(0x1P-1021);

/// Flushes a tiny moment to zero. Low-precision kernels omit `kFlush`, and flush as they store.
template <bool kFlush, class Real, bool kSquare = false, class F>
HALFSTEP_INLINE F flushed(F moment) {
  if constexpr (!kFlush) return moment;
  if constexpr (kSquare) {
    return moment < kSmallestMoment<Real> ? F{} : moment;
  } else if constexpr (sizeof(Real) == 4) {
    using U = typename Lanes<F>::Bits;
    const auto bits = bit_cast<U>(moment);
    return bit_cast<F>(Lanes<U>::zero_unless(bits, 0x7F000000U, bits));
  } else {
    return Lanes<F>::abs(moment) < kSmallestMoment<Real> ? F{} : moment;
  }
}

/// The gradient of the loss plus an L2 penalty.
template <class F, class Real>
HALFSTEP_INLINE F penalised(F gradient, F weight, Real penalty) {
  return penalty == 0 ? gradient : multiply_add(weight, penalty, gradient);
}

/// Cautious decay (Chen et al., 2025) acts only where the update too moves a weight toward zero.
template <class Real, class F>
HALFSTEP_INLINE F cautiously(F direction, F weight, F decayed, F plain) {
  return direction * weight >= Real(0) ? decayed : plain;
}

/// A moving average's next value.
template <class F, class Real>
HALFSTEP_INLINE F averaged(F average, Real beta, F value, Real rest) {
  return multiply_add(value, rest, average * beta);
}

/// The same for a mean of squares.
template <class F, class Real>
HALFSTEP_INLINE F averaged_square(F average, Real beta, F value, Real rest) {
  return multiply_add(value * rest, value, average * beta);
}

/// The count is a double (float32 stops at 2^24), and the user may have edited it to anything.
HALFSTEP_INLINE void count_step(double& step) { step = smaller(larger(step, 0.0) + 1, 0x1P53); }

template <class F>
struct ElementUpdate {
  F size;
  F variance;  ///< Set for a `direction` that divides by its square root.
};

struct Formula {
  static constexpr UpdateTraits kUpdate{};
  static constexpr bool kReadsWeight = false;  ///< Whether `advance` reads the weight.
  /// Whether kernels should overlap `direction` with the rest. They then get the update from the
  /// stored moments, by the formula's `update_of`.
  static constexpr bool kSlow = false;
  static constexpr bool kMayBeCautious = false;  ///< Whether the terms have the flag `cautious`.

  static constexpr bool suits(const Settings& /*settings*/) { return true; }
  /// Why these settings do not go together. Null if they do.
  static constexpr const char* objection(const Settings& /*settings*/) { return nullptr; }
  static void progress(Settings& /*settings*/) {}

  template <class Terms, class F>
  HALFSTEP_INLINE F direction(const Terms& /*terms*/, ElementUpdate<F> update) {
    return update.size;
  }
};

// The tables' columns, as constants that device code can read.

template <class Rule>
inline constexpr bool kIsFused = Rule::kUpdate.fused;

template <class Rule>
inline constexpr bool kWritesDirection = Rule::kUpdate.matrices;

template <class Rule, int kMoments = Rule::kMoments>
inline constexpr bool kCanBeLowPrecision = Rule::kState[kMoments - 1].quantise != Quantise::never &&
                                           kCanBeLowPrecision<Rule, kMoments - 1>;
template <class Rule>
inline constexpr bool kCanBeLowPrecision<Rule, 0> = kIsFused<Rule>;

template <class Rule, int k>
struct MomentOf {
  static constexpr int kIndex = k;
  static constexpr bool kSquare = Rule::kState[k].quantise == Quantise::as_square;
  static constexpr bool kStartsAsWeight = Rule::kState[k].start == Start::weight;
};

/// Calls `visit` with each MomentOf the formula.
template <class Rule, int k = 0, class Visit>
HALFSTEP_INLINE void for_each_moment(const Visit& visit) {
  if constexpr (k < Rule::kMoments) {
    visit(MomentOf<Rule, k>{});
    for_each_moment<Rule, k + 1>(visit);
  }
}

}  // namespace halfstep::math
