// `Lanes<F>` is all that the formulas need of a number type beyond its operators.
// Here are the scalars; each CPU target adds its vector.
#pragma once

#include <halfstep/tensor.h>

#include <cmath>

#include "core/portable.h"
#include "math/half.h"

#ifdef __CUDACC__
#include <cuda_fp16.h>
#endif

namespace halfstep::math {

/// For unsigned integers and vectors of them. Some targets have an instruction for each.
template <class U>
struct BasicLanes {
  /// `x` where `test` has any of `bits`, and else 0. `bits` must not hold the sign bit.
  template <class Bits>
  HALFSTEP_INLINE U zero_unless(U test, Bits bits, U x) {
    return (test & bits) == 0 ? U{} : x;
  }
  /// How far `x` is over `least`, or 0.
  HALFSTEP_INLINE U excess(U x, U least) { return larger<U>(x, least) - least; }
  /// The products of the upper 16 bits and of the lower 16, each in its place.
  HALFSTEP_INLINE U multiply_halves(U a, U b) {
    return ((a * b) & 0xFFFFU) | ((a & 0xFFFF0000U) * (b >> 16));
  }
};

template <class F>
struct LanesOf {
  using Type = BasicLanes<F>;
};

template <class F>
using Lanes = typename LanesOf<F>::Type;

template <>
struct BasicLanes<float> {
  using Bits = u32;

  HALFSTEP_INLINE float sqrt(float x) { return ::sqrtf(x); }
  HALFSTEP_INLINE float abs(float x) { return ::fabsf(x); }
  HALFSTEP_INLINE float fma(float a, float b, float c) { return ::fmaf(a, b, c); }
  /// Whether any lane is NaN or has a magnitude over `limit`.
  HALFSTEP_INLINE bool any_beyond(float x, float limit) { return !(abs(x) <= limit); }

  HALFSTEP_INLINE float load(const float* p) { return *p; }
  HALFSTEP_INLINE float load(const double* p) { return static_cast<float>(*p); }
  HALFSTEP_INLINE float load(const BFloat* p) { return bit_cast<float>(u32{p->bits} << 16); }
  HALFSTEP_INLINE float load(const Half* p) {
#ifdef __CUDA_ARCH__
    return __half2float(__ushort_as_half(p->bits));
#else
    return widen_half<float>(u32{p->bits});
#endif
  }
  /// Loads 16 bits, sign-extended.
  HALFSTEP_INLINE u32 load_signed(const u16* p) {
    return static_cast<u32>(i32{static_cast<std::int16_t>(*p)});
  }

  HALFSTEP_INLINE void store(float* p, float x) { *p = x; }
  HALFSTEP_INLINE void store(Half* p, float x) {
#ifdef __CUDA_ARCH__
    p->bits = __half_as_ushort(__float2half_rn(x));
#else
    p->bits = static_cast<u16>(narrow_to_half<u32>(x));
#endif
  }
  HALFSTEP_INLINE void store(BFloat* p, float x) {
    p->bits = static_cast<u16>(narrow_to_bfloat<u32>(x) >> 16);
  }
  /// Stores the upper 16 bits of `upper` and the lower 16 of `lower`.
  HALFSTEP_INLINE void store_halves(BFloat* high, u32 upper, u16* low, u32 lower) {
    high->bits = static_cast<u16>(upper >> 16);
    *low = static_cast<u16>(lower);
  }
  /// The value that a store to float16 and a load would give.
  HALFSTEP_INLINE float through_half(float x) {
    Half half{};
    store(&half, x);
    return load(&half);
  }
};

template <>
struct BasicLanes<double> {
  HALFSTEP_INLINE double sqrt(double x) { return ::sqrt(x); }
  HALFSTEP_INLINE double abs(double x) { return ::fabs(x); }
  HALFSTEP_INLINE double fma(double a, double b, double c) { return ::fma(a, b, c); }
  HALFSTEP_INLINE double load(const double* p) { return *p; }
  template <class T>
  HALFSTEP_INLINE double load(const T* p) {
    return Lanes<float>::load(p);
  }
  HALFSTEP_INLINE void store(double* p, double x) { *p = x; }
};

/// a * b + c with one rounding. The compiler fuses nothing by itself, so all targets agree.
/// `b` and `c` may be scalars: subtracting a vector of zeros spreads them over the lanes.
template <class F, class B, class C>
HALFSTEP_INLINE F multiply_add(F a, B b, C c) {
  return Lanes<F>::fma(a, b - F{}, c - F{});
}

/// Calls `visit` with a value of the element type of a floating `dtype`.
template <class Visit>
HALFSTEP_INLINE void with_element(DType dtype, const Visit& visit) {
  if (dtype == DType::bfloat16) {
    visit(BFloat{});
  } else if (dtype == DType::float16) {
    visit(Half{});
  } else if (dtype == DType::float32) {
    visit(float{});
  } else {
    visit(double{});
  }
}

}  // namespace halfstep::math
