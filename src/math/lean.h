// The lean formats, and the rounding by chance that keeps them unbiased.
//
// To round by chance, add noise to the bits that are to go, and cut them off. Between two powers of
// two a float's bits are linear in its value, so on average the result is exact.
#pragma once

#include "math/master.h"

namespace halfstep::math {

/// The elements that share an 8-bit scale. It divides kBlock.
inline constexpr i64 kGroup = 32;
inline constexpr int kMostLeanMoments = 2;

template <class Rule>
inline constexpr bool kCanBeLean = Rule::kUpdates && Rule::kMoments <= kMostLeanMoments;

/// For a bfloat16 weight that is its own master. `weight_by_chance` stores it.
struct NoMaster {
  using Extra = u16;
  static constexpr bool kHasExtra = false;

  template <class F>
  HALFSTEP_INLINE F load(const BFloat* weight, const u16* /*none*/) {
    return Lanes<F>::load(weight);
  }
};

/// SplitMix64's mixer.
HALFSTEP_INLINE u64 scramble(u64 x) {
  x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9U;
  x = (x ^ (x >> 27)) * 0x94D049BB133111EBU;
  return x ^ (x >> 31);
}

/// An element's counter is this many more than that of the one before it.
inline constexpr u32 kCounterStep = 0x9E3779B1U;

/// `key` stands for the seed and the parameter.
HALFSTEP_INLINE u32 counter_of(u64 key, i64 step, i64 element) {
  const u64 start = scramble(key + static_cast<u64>(step) * 0x9E3779B97F4A7C15U);
  return static_cast<u32>(start) + static_cast<u32>(element) * kCounterStep;
}

/// One to one, so each element's noise is as uniform, and as new in each step, as the counter's
/// start. It only has to part neighbours, for which one round is enough. Weights use its lower
/// bits, and moments its upper.
template <class U>
HALFSTEP_INLINE U noise_of(U counter) {
  return (counter ^ (counter >> 15)) * 0x85EBCA6BU;
}

/// The noise that rounds a moment to nearest.
inline constexpr u32 kNoNoise = 0x80000000U;

/// As bfloat16, in the upper 16 bits.
template <class F, class U>
HALFSTEP_INLINE U weight_by_chance(F weight, U noise) {
  return bit_cast<U>(saturate(weight, kLargestBFloat)) + (noise & 0xFFFFU);
}

template <class F, class U>
HALFSTEP_INLINE U moment_by_chance(F moment, U noise) {
  return bit_cast<U>(moment) + (noise >> 16);
}

/// A moment as a byte. A code counts steps up from its group's floor, among the floats that have
/// three bits of mantissa: eight steps double the value. The floor follows the group's largest
/// element, and is stored as a bfloat16. All functions take its bits as a float32.
template <bool kSquare>
struct Code;

inline constexpr int kCodeShift = 20;
inline constexpr u32 kCodeStep = 1U << kCodeShift;

/// The floor from which the step of `largest` is `steps` up. A lower one would give subnormals.
template <class U>
HALFSTEP_INLINE U floor_under(U largest, u32 steps, u32 lowest) {
  const U top = larger<U>(largest & ~(kCodeStep - 1), U{} + (steps + lowest) * kCodeStep);
  return largest == 0 ? U{} : top - steps * kCodeStep;
}

/// A mean of squares. What is under 2^-32 of the largest is raised to that, and never becomes zero.
template <>
struct Code<true> {
  template <class U>
  HALFSTEP_INLINE U floor_for(U largest) {
    return floor_under(largest, 254, 16);
  }
  template <class F, class U>
  HALFSTEP_INLINE U encode(F x, U floor, U noise) {
    return (larger<U>(bit_cast<U>(x) + (noise >> (32 - kCodeShift)), floor) - floor) >> kCodeShift;
  }
  template <class F, class U>
  HALFSTEP_INLINE F decode(const u8* code, U floor) {
    return bit_cast<F>((Lanes<F>::load_bytes(code) << kCodeShift) + floor);
  }
};

/// A sign, and seven bits for the magnitude plus the floor. So zero is exact, and under 2^-16 of
/// the largest the steps are even: small enough that rounding up is no large update beside the
/// floor of the squares.
template <>
struct Code<false> {
  template <class U>
  HALFSTEP_INLINE U floor_for(U largest) {
    return floor_under(largest, 125, 40);
  }
  template <class F, class U>
  HALFSTEP_INLINE U encode(F x, U floor, U noise) {
    const U raised = bit_cast<U>(Lanes<F>::abs(x) + bit_cast<F>(floor));
    return ((raised + (noise >> (32 - kCodeShift)) - floor) >> kCodeShift) |
           ((bit_cast<U>(x) >> 24) & 0x80U);
  }
  template <class F, class U>
  HALFSTEP_INLINE F decode(const u8* code, U floor) {
    const U bits = Lanes<F>::load_signed_bytes(code) << kCodeShift;
    const U signed_floor = (bits & kSignBit) | floor;
    return bit_cast<F>((bits & (127 * kCodeStep)) + signed_floor) - bit_cast<F>(signed_floor);
  }
};

}  // namespace halfstep::math
