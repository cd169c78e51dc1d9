// The formulas beside the step: scaling, averaging over ranks, and fingerprints.
#pragma once

#include <type_traits>

#include "core/portable.h"
#include "math/lanes.h"

namespace halfstep::math {

/// A type in which a sum of a few equal elements is exact, and one of float16s cannot overflow.
template <class T>
using Wider = std::conditional_t<sizeof(T) == 2, float, double>;

/// Rounds to nearest, ties to even. Unlike a weight, a gradient has no remainder.
HALFSTEP_INLINE void store_rounded(BFloat* p, float x) { Lanes<float>::store(p, x); }
HALFSTEP_INLINE void store_rounded(Half* p, float x) { Lanes<float>::store(p, x); }
HALFSTEP_INLINE void store_rounded(float* p, double x) { *p = static_cast<float>(x); }
HALFSTEP_INLINE void store_rounded(double* p, double x) { *p = x; }

/// A number as two factors that are both normal, however small or large it is.
template <class Real>
struct Factor {
  Real shift;  ///< A power of two.
  Real rest;
};

template <class Real>
HALFSTEP_INLINE Factor<Real> factor_of(double x) {
  const double size = Lanes<double>::abs(x);
  const double shift = size < 0x1P-100 && size > 0 ? 0x1P-100 : size > 0x1P100 ? 0x1P100 : 1;
  return {static_cast<Real>(shift), static_cast<Real>(x / shift)};
}

template <class F, class Real>
HALFSTEP_INLINE F times(F x, const Factor<Real>& factor) {
  return x * factor.shift * factor.rest;
}

template <class F, class Real>
HALFSTEP_INLINE F times(F x, Real factor) {
  return x * factor;
}

/// The means of `kCount` adjacent elements over `ranks` arrays `stride` apart, summed in order.
template <int kCount, class T>
HALFSTEP_INLINE void mean_of(const T* parts, i64 stride, int ranks, T* out) {
  Wider<T> sums[kCount];
  for (int i = 0; i < kCount; ++i) sums[i] = Lanes<Wider<T>>::load(parts + i);
  for (i64 rank = 1; rank < ranks; ++rank) {
    for (int i = 0; i < kCount; ++i) sums[i] += Lanes<Wider<T>>::load(parts + rank * stride + i);
  }
  for (int i = 0; i < kCount; ++i) store_rounded(out + i, sums[i] / static_cast<Wider<T>>(ranks));
}

/// Like `mean_of`, but not rounded to 16 bits. `F` holds one or more `Wider<T>`.
template <class F, class T>
HALFSTEP_INLINE F wide_mean_at(const T* parts, i64 stride, int ranks, int divisor) {
  F sum = Lanes<F>::load(parts);
  for (i64 rank = 1; rank < ranks; ++rank) sum += Lanes<F>::load(parts + rank * stride);
  return sum / static_cast<Wider<T>>(divisor);
}

/// The type in which a wide mean is kept.
template <class T>
using Kept = std::conditional_t<sizeof(T) == 8, double, float>;

/// A fingerprint's term is the 64-bit product of these two: the bits, and an odd key made from the
/// index. It cannot wrap, so any change of the bits changes it; and it runs at memory bandwidth.
template <class U>
struct Factors {
  U value;
  U key;
};

/// `spread` is the index times this, plus a seed, which a loop can keep up by adding.
inline constexpr u32 kIndexSpread = 0x9E3779B1U;

template <class U>
HALFSTEP_INLINE Factors<U> factors_of(U bits, U spread) {
  return {bits ^ spread, ((spread ^ (spread >> 15)) * 0x85EBCA6BU) | 1U};
}

HALFSTEP_INLINE u64 mix(u32 bits, u32 index, u32 seed) {
  const Factors<u32> factors = factors_of(bits, index * kIndexSpread + seed);
  return u64{factors.value} * factors.key;
}

/// A seed derived from the upper half of a global index.
HALFSTEP_INLINE u32 seed_of(i64 index) { return static_cast<u32>(index >> 32) * 0xC2B2AE35U + 1; }

/// One element's term of a fingerprint. `index` is the lower half of its global index.
template <class T>
HALFSTEP_INLINE u64 fingerprint_term(T element, u32 index, u32 seed) {
  if constexpr (sizeof(T) == 8) {
    const auto bits = bit_cast<u64>(element);
    return mix(static_cast<u32>(bits), index, seed) +
           mix(static_cast<u32>(bits >> 32), index, ~seed);
  } else {
    return mix(bit_cast<std::conditional_t<sizeof(T) == 2, u16, u32>>(element), index, seed);
  }
}

}  // namespace halfstep::math
