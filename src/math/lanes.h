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

template <class F>
struct ScalarLanes;

template <class F>
struct LanesOf {
  using Type = ScalarLanes<F>;
};

template <class F>
using Lanes = typename LanesOf<F>::Type;

template <>
struct ScalarLanes<float> {
  using Bits = u32;

  HALFSTEP_INLINE float sqrt(float x) { return ::sqrtf(x); }
  HALFSTEP_INLINE float abs(float x) { return ::fabsf(x); }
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
struct ScalarLanes<double> {
  HALFSTEP_INLINE double sqrt(double x) { return ::sqrt(x); }
  HALFSTEP_INLINE double abs(double x) { return ::fabs(x); }
  HALFSTEP_INLINE double load(const double* p) { return *p; }
  template <class T>
  HALFSTEP_INLINE double load(const T* p) {
    return Lanes<float>::load(p);
  }
  HALFSTEP_INLINE void store(double* p, double x) { *p = x; }
};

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
