// Normal values that depend only on a key and an element's index, with the same bits everywhere.
#pragma once

#include "math/low_precision.h"

namespace halfstep::math {

/// ln(x) for `x` in (0, 1], to float32's precision.
HALFSTEP_INLINE float natural_log(float x) {
  // x = 2^exponent * fraction, with the fraction between sqrt(1/2) and sqrt(2).
  constexpr i32 kRootOfHalf = 0x3F3504F3;
  const i32 exponent = (bit_cast<i32>(x) - kRootOfHalf) >> 23;
  const auto fraction = bit_cast<float>(bit_cast<i32>(x) - exponent * (1 << 23));
  const float t = (fraction - 1) / (fraction + 1);
  const float s = t * t;
  const float atanh = t * (1 + s * (1.F / 3 + s * (1.F / 5 + s * (1.F / 7 + s * (1.F / 9)))));
  return static_cast<float>(exponent) * 0.69314718F + 2 * atanh;
}

/// sin(x) for `x` between -pi/2 and pi/2.
HALFSTEP_INLINE float sine(float x) {
  const float s = x * x;
  const float tail = 1.F / 5040 - s * (1.F / 362880 - s * (1.F / 39916800));
  return x * (1 - s * (1.F / 6 - s * (1.F / 120 - s * tail)));
}

/// Output `index` of SplitMix64.
HALFSTEP_INLINE u64 random_bits(u64 key, i64 index) {
  return scramble(key + static_cast<u64>(index) * 0x9E3779B97F4A7C15U);
}

// The Box-Muller transform is `radius_of` times `sine_of`. It reaches 6.66 standard deviations.
HALFSTEP_INLINE float radius_of(u64 bits) {
  const float uniform = (static_cast<float>(static_cast<i32>(bits >> 33)) + 0.5F) * 0x1P-31F;
  return Lanes<float>::sqrt(-2 * natural_log(uniform));
}
HALFSTEP_INLINE float sine_of(u64 bits) {
  return sine((static_cast<float>(static_cast<i32>(bits)) + 0.5F) * 0x1.921fb6P-31F);
}

struct Normal {
  u64 key;
  float sigma;
};

/// Every type gets the float32 value, rounded or widened.
template <class T>
HALFSTEP_INLINE void store_normal(T* to, float value) {
  Lanes<std::conditional_t<sizeof(T) == 8, double, float>>::store(to, value);
}

}  // namespace halfstep::math
