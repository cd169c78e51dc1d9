// Powers from the four operations alone: libm's differ between host and device.
#pragma once

#include "core/portable.h"

namespace halfstep::math {

HALFSTEP_INLINE double integer_power(double base, i64 exponent) {
  double result = 1;
  for (; exponent > 0; exponent >>= 1) {
    if ((exponent & 1) != 0) result *= base;
    base *= base;
  }
  return result;
}

/// log2(x) for a positive normal `x`, to about 1e-13. Branch-free, so that loops over it vectorise.
HALFSTEP_INLINE double log2_of(double x) {
  // x = 2^exponent * fraction, with the fraction between sqrt(1/2) and sqrt(2).
  constexpr u64 kOne = 0x3FF0000000000000U;
  constexpr u64 kRootOfHalf = 0x3FE6A09E667F3BCDU;
  const u64 biased = (bit_cast<u64>(x) + (kOne - kRootOfHalf)) >> 52;
  const auto fraction = bit_cast<double>(bit_cast<u64>(x) + kOne - (biased << 52));
  const double exponent = bit_cast<double>(biased | 0x4330000000000000U) - (0x1P52 + 1023);
  // ln(fraction) = 2 atanh(t).
  const double t = (fraction - 1) / (fraction + 1);
  const double s = t * t;
  const double tail = 1. / 9 + s * (1. / 11 + s * (1. / 13 + s * (1. / 15)));
  const double series = 1 + s * (1. / 3 + s * (1. / 5 + s * (1. / 7 + s * tail)));
  return exponent + 2.8853900817779268 * t * series;
}

/// 2^y for `y` between -1000 and 1000, to about 1e-12.
HALFSTEP_INLINE double exp2_of(double y) {
  constexpr double kRounder = 0x1.8P52;  // Adding it leaves the nearest integer in the low bits.
  const double rounded = y + kRounder;
  const double r = (y - (rounded - kRounder)) * 0.6931471805599453;
  const double far = 1. / 5040 + r * (1. / 40320 + r * (1. / 362880 + r * (1. / 3628800)));
  const double near = 1. / 6 + r * (1. / 24 + r * (1. / 120 + r * (1. / 720 + r * far)));
  const double series = 1 + r * (1 + r * (0.5 + r * near));
  return bit_cast<double>(bit_cast<u64>(series) + (bit_cast<u64>(rounded) << 52));
}

/// x^p for x >= 0 and p > 0. Results under 2^-900 come out as about 2^-900.
HALFSTEP_INLINE double power(double x, double p) {
  return exp2_of(larger(p * log2_of(larger(x, 0x1P-1000)), -900.0));
}

}  // namespace halfstep::math
