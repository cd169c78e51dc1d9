// AVX-512 F, BW, DQ and VL.
#pragma once

#include <immintrin.h>

#include "backend/cpu/vector.h"

namespace halfstep::cpu {
namespace {

struct Avx512Lanes : PortableLanes {
  HALFSTEP_INLINE Floats sqrt(Floats x) { return _mm512_sqrt_ps(x); }
  HALFSTEP_INLINE bool any_beyond(Floats x, float limit) {
    return _mm512_cmp_ps_mask(abs(x), _mm512_set1_ps(limit), _CMP_NLE_UQ) != 0;
  }
  HALFSTEP_INLINE Words load_signed(const void* p) {
    return bit_cast<Words>(_mm512_cvtepi16_epi32(load_vector<__m256i>(p)));
  }
  HALFSTEP_INLINE Floats load_half(const math::Half* p) {
    return _mm512_cvtph_ps(load_vector<__m256i>(p));
  }
  HALFSTEP_INLINE void store_half(math::Half* p, Floats x) {
    store_vector(p, _mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
  }
  HALFSTEP_INLINE void store_halves(math::BFloat* high, Words upper, u16* low, Words lower) {
    store_vector(high, _mm512_cvtepi32_epi16(bit_cast<__m512i>(upper >> 16)));
    store_vector(low, _mm512_cvtepi32_epi16(bit_cast<__m512i>(lower)));
  }
  HALFSTEP_INLINE Floats through_half(Floats x) {
    return _mm512_cvtph_ps(_mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
  }
  HALFSTEP_INLINE void widen(Floats x, Doubles& lower, Doubles& upper) {
    lower = _mm512_cvtps_pd(_mm512_castps512_ps256(x));
    upper = _mm512_cvtps_pd(_mm512_extractf32x8_ps(x, 1));
  }
  HALFSTEP_INLINE Doubles add_square(Doubles sum, Doubles x) { return _mm512_fmadd_pd(x, x, sum); }
};

}  // namespace
}  // namespace halfstep::cpu

template <>
struct halfstep::math::LanesOf<halfstep::cpu::Floats> {
  using Type = cpu::VectorLanes<cpu::Avx512Lanes>;
};
