// A fixed-point sum that spans the squares of float32. Being made of integers, it comes out the
// same in whatever order threads and ranks add to it.
#pragma once

#include "core/portable.h"

namespace halfstep::math {

inline constexpr int kLimbs = 20;
inline constexpr int kFractionBits = 320;

/// Limb i counts units of 2^(32 i - 320). Carries wait in the upper halves, so it takes 2^32 terms.
struct ExactSum {
  u64 limbs[kLimbs];
};

/// A term cut at the limbs' borders: `parts[i]` belongs to limb `first + i`.
struct LimbParts {
  int first;
  u64 parts[3];
};

/// For `term` in [0, 2^300). Bits under 2^-320 are dropped.
HALFSTEP_INLINE LimbParts cut_into_limbs(double term) {
  const auto bits = bit_cast<u64>(term);
  int position = static_cast<int>(bits >> 52) - 1075 + kFractionBits;
  u64 digits = (bits & 0xFFFFFFFFFFFFFU) | (u64{1} << 52);
  if (position < 0) {
    digits = position > -64 ? digits >> -position : 0;
    position = 0;
  }
  const int shift = position % 32;
  const u64 upper = digits >> (32 - shift);
  return {position / 32, {(digits << shift) & 0xFFFFFFFFU, upper & 0xFFFFFFFFU, upper >> 32}};
}

HALFSTEP_INLINE void add(ExactSum& sum, double term) {
  const LimbParts cut = cut_into_limbs(term);
  for (int i = 0; i < 3; ++i) sum.limbs[cut.first + i] += cut.parts[i];
}

HALFSTEP_INLINE void add(ExactSum& sum, const ExactSum& other) {
  for (int i = 0; i < kLimbs; ++i) sum.limbs[i] += other.limbs[i];
}

HALFSTEP_INLINE double value_of(const ExactSum& sum) {
  double value = 0;
  double unit = 0x1P-320;
  u64 carry = 0;
  for (const u64 limb : sum.limbs) {
    const u64 digits = (limb & 0xFFFFFFFFU) + carry;
    carry = (limb >> 32) + (digits >> 32);
    value += static_cast<double>(digits & 0xFFFFFFFFU) * unit;
    unit *= 0x1P32;
  }
  return value + static_cast<double>(carry) * unit;
}

}  // namespace halfstep::math
