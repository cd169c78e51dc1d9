// Vector operations for NEON on aarch64.
#pragma once

#include <arm_neon.h>

#include "backend/cpu/vector.h"

namespace halfstep::cpu {
namespace {

struct NeonLanes : PortableLanes {
  HALFSTEP_INLINE Floats sqrt(Floats x) { return vsqrtq_f32(x); }
  HALFSTEP_INLINE Floats fma(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
  HALFSTEP_INLINE bool any_beyond(Floats x, float limit) {
    return vminvq_u32(vcaleq_f32(x, vdupq_n_f32(limit))) == 0;
  }
  HALFSTEP_INLINE Words load_signed(const void* p) {
    return bit_cast<Words>(vmovl_s16(load_vector<int16x4_t>(p)));
  }
  HALFSTEP_INLINE Floats load_half(const math::Half* p) {
    return vcvt_f32_f16(load_vector<float16x4_t>(p));
  }
  HALFSTEP_INLINE void store_half(math::Half* p, Floats x) { store_vector(p, vcvt_f16_f32(x)); }
  HALFSTEP_INLINE Floats through_half(Floats x) { return vcvt_f32_f16(vcvt_f16_f32(x)); }
  HALFSTEP_INLINE Doubles load_wide(const float* p) { return vcvt_f64_f32(vld1_f32(p)); }
  HALFSTEP_INLINE Longs multiply_lower(Longs a, Longs b) {
    return vmull_u32(vmovn_u64(a), vmovn_u64(b));
  }
  HALFSTEP_INLINE Doubles add_square(Doubles sum, Doubles x) { return vfmaq_f64(sum, x, x); }
};

}  // namespace
}  // namespace halfstep::cpu

template <>
struct halfstep::math::LanesOf<halfstep::cpu::Floats> {
  using Type = cpu::VectorLanes<cpu::NeonLanes>;
};

template <>
struct halfstep::math::LanesOf<halfstep::cpu::Words> {
  using Type = cpu::PortableWords;
};
