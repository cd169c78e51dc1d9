// Low-precision state, and the stochastic rounding that keeps it unbiased.
//
// Stochastic rounding adds noise to the bits that will be dropped, then truncates. Between two
// powers of two a float's bits are linear in its value, so on average the result is exact.
#pragma once

#include "math/master.h"

namespace halfstep::math {

/// The number of elements that share an 8-bit scale. A divisor of kBlock.
inline constexpr i64 kGroup = 32;

/// The master kind of a bfloat16 weight that is its own master. `round_weight` rounds it.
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

HALFSTEP_INLINE u64 key_of(u64 seed, u64 hash_of_name) {
  return scramble(scramble(seed) ^ hash_of_name);
}

/// The difference between the counters of consecutive groups.
inline constexpr u32 kCounterStep = 0x9E3779B1U;

/// A group's stochastic-rounding counter. `key` stands for the seed and the parameter.
HALFSTEP_INLINE u32 counter_of(u64 key, i64 step, i64 group) {
  const u64 start = scramble(key + static_cast<u64>(step) * 0x9E3779B97F4A7C15U);
  return static_cast<u32>(start) + static_cast<u32>(group) * kCounterStep;
}

/// A group's noise. The hash is a bijection, so the noise is as uniform, and as fresh in each step,
/// as the counter's start. Weights use its lower bits, and moments the upper.
template <class U>
HALFSTEP_INLINE U noise_of(U counter) {
  return (counter ^ (counter >> 15)) * 0x85EBCA6BU;
}

/// What `noise_in_group` multiplies both halves by, for a group's element `index`. An odd factor
/// keeps the noise uniform. Of all 16-bit numbers, this one's powers correlate the elements least.
HALFSTEP_INLINE constexpr u32 noise_factor(int index) {
  u32 factor = 1;
  for (u32 power = 0x205DU; index != 0; index >>= 1, power *= power) {
    if ((index & 1) != 0) factor *= power;
  }
  return (factor & 0xFFFFU) * 0x10001U;
}

/// An element's noise, from its group's. So one hash serves a whole group.
template <class U>
HALFSTEP_INLINE U noise_in_group(U noise, U factor) {
  return Lanes<U>::multiply_halves(noise, factor);
}

/// The noise that rounds a moment to nearest.
inline constexpr u32 kNoNoise = 0x80000000U;

/// The noise that rounds a weight to nearest.
inline constexpr u32 kNoWeightNoise = 0x8000U;

/// Rounds stochastically to bfloat16, in the upper 16 bits.
template <class F, class U>
HALFSTEP_INLINE U round_weight(F weight, U noise) {
  return bit_cast<U>(saturate(weight, kLargestBFloat)) + (noise & 0xFFFFU);
}

template <class F, class U>
HALFSTEP_INLINE U round_moment(F moment, U noise) {
  return bit_cast<U>(moment) + (noise >> 16);
}

/// Like `flushed`, for the bits of one or more bfloat16s.
template <class H>
HALFSTEP_INLINE H flushed_bfloat(H x) {
  return Lanes<H>::zero_unless(x, u16{0x7F00}, x);
}

/// Rounds stochastically to the upper 12 bits. The next 4 bits mean nothing.
template <class F, class U>
HALFSTEP_INLINE U round_code(F moment, U noise) {
  return bit_cast<U>(moment) + (noise >> 12);
}

/// A moment as a byte. A code counts steps up from its group's floor, among the floats that have
/// three bits of mantissa: eight steps double the value. The floor follows the group's largest
/// element, and is the scale that is stored. `H` holds the bits of one or more bfloat16s: the upper
/// half of `round_code`. In 16 bits, a vector does twice as many at once.
template <bool kSquare>
struct Code;

/// 2^-125. A lower floor would give subnormals, and a group that is all under it becomes zero.
inline constexpr u16 kLowestFloor = 0x100;

/// The floor from which `largest` is `kSteps` up.
template <u16 kSteps, class H>
HALFSTEP_INLINE H floor_under(H largest) {
  const H top = largest & 0xFFF0;
  const H floor = larger<H>(top, H{} + u16{kLowestFloor + kSteps * 16}) - u16{kSteps * 16};
  return top < kLowestFloor ? H{} : floor;
}

/// The value that is encoded as 0. A group that is all under kLowestFloor has only such codes.
template <class H>
HALFSTEP_INLINE H zero_for(H floor) {
  return larger<H>(floor, H{} + kLowestFloor);
}

/// The code for a mean of squares. Values under 2^-32 of the largest round up to that, never to 0.
template <>
struct Code<true> {
  template <class H>
  HALFSTEP_INLINE H magnitude(H x) {
    return x;
  }
  template <class H>
  HALFSTEP_INLINE H floor_for(H largest) {
    return floor_under<255>(largest);
  }
  /// `zero` is `zero_for(floor)`.
  template <class H>
  HALFSTEP_INLINE H encode(H x, H zero) {
    return Lanes<H>::excess(x, zero) >> 4;
  }
  template <class H>
  HALFSTEP_INLINE H decode(H code, H floor) {
    return (code << 4) + floor;
  }
};

/// The signed code: a sign and seven bits. Values under 2^-16 of the largest become zero.
template <>
struct Code<false> {
  template <class H>
  HALFSTEP_INLINE H magnitude(H x) {
    return x & 0x7FFF;
  }
  template <class H>
  HALFSTEP_INLINE H floor_for(H largest) {
    return floor_under<127>(largest);
  }
  template <class H>
  HALFSTEP_INLINE H encode(H x, H zero) {
    return Code<true>::encode(magnitude(x), zero) | ((x >> 8) & 0x80);
  }
  /// `code` is sign-extended.
  template <class H>
  HALFSTEP_INLINE H decode(H code, H floor) {
    return Lanes<H>::zero_unless(code, u16{0x7F}, ((code << 4) & 0x87F0) + floor);
  }
};

template <bool kSquare>
HALFSTEP_INLINE float value_of_code(u8 code, u16 floor) {
  const auto wide = static_cast<u32>(kSquare ? i32{code} : i32{static_cast<std::int8_t>(code)});
  return bit_cast<float>(Code<kSquare>::template decode<u32>(wide, floor) << 16);
}

}  // namespace halfstep::math
