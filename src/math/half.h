// The two 16-bit types, and float16 conversion for targets without an instruction for it.
// `F` is float or a vector of floats, and `U` holds the same number of 32-bit lanes.
#pragma once

#include "core/portable.h"

namespace halfstep::math {

struct Half {
  u16 bits;
};

struct BFloat {
  u16 bits;
};

inline constexpr u32 kSignBit = 0x80000000U;
inline constexpr u32 kInfBits = 0x7F800000U;
inline constexpr u32 kQuietNanBits = 0x7FC00000U;
inline constexpr float kLargestHalf = 65504.0F;
inline constexpr float kLargestBFloat = 0x1.feP127F;
inline constexpr float kLargestFloat = 0x1.fffffeP127F;

/// Converts float16 bits to float, exactly. NaNs come out quiet, as from the hardware.
template <class F, class U>
HALFSTEP_INLINE F widen_half(U half) {
  const U magnitude = half & 0x7FFFU;
  const U shifted = magnitude << 13;
  // A subnormal is read with the smallest normal's leading one, which is then taken off.
  const U subnormal = bit_cast<U>(bit_cast<F>(shifted + (113U << 23)) - 0x1P-14F);
  U bits = magnitude < 0x0400U ? subnormal : shifted + (112U << 23);
  bits = magnitude >= 0x7C00U ? shifted | kInfBits : bits;
  bits = magnitude > 0x7C00U ? bits | kQuietNanBits : bits;
  return bit_cast<F>(bits | ((half & 0x8000U) << 16));
}

/// Converts to float16 bits, rounding to nearest, ties to even.
template <class U, class F>
HALFSTEP_INLINE U narrow_to_half(F value) {
  const U bits = bit_cast<U>(value);
  const U magnitude = bits & ~kSignBit;
  // Beside 0.5, float32's last place is float16's smallest subnormal, so the addition rounds.
  const U subnormal = bit_cast<U>(bit_cast<F>(magnitude) + 0.5F) - 0x3F000000U;
  const U normal = (magnitude - (112U << 23) + 0x0FFFU + ((magnitude >> 13) & 1U)) >> 13;
  U half = magnitude < (113U << 23) ? subnormal : smaller<U>(normal, U{} + 0x7C00U);
  half = magnitude > kInfBits ? ((magnitude >> 13) & 0x03FFU) | 0x7E00U : half;
  return half | ((bits >> 16) & 0x8000U);
}

/// Converts to bfloat16 in the upper 16 bits, rounding to nearest, ties to even.
template <class U, class F>
HALFSTEP_INLINE U narrow_to_bfloat(F value) {
  const U bits = bit_cast<U>(value);
  const U rounded = bits + 0x7FFFU + ((bits >> 16) & 1U);
  return ((bits & ~kSignBit) > kInfBits ? bits | kQuietNanBits : rounded) & 0xFFFF0000U;
}

}  // namespace halfstep::math
