// Vector operations for AVX2, with FMA and F16C.
#pragma once

#include <immintrin.h>

#include "backend/cpu/vector.h"

namespace halfstep::cpu {
namespace {

struct Avx2Lanes : PortableLanes {
  HALFSTEP_INLINE Floats sqrt(Floats x) { return _mm256_sqrt_ps(x); }
  HALFSTEP_INLINE bool any_beyond(Floats x, float limit) {
    return _mm256_movemask_ps(_mm256_cmp_ps(abs(x), _mm256_set1_ps(limit), _CMP_NLE_UQ)) != 0;
  }
  HALFSTEP_INLINE Words load_signed(const void* p) {
    return bit_cast<Words>(_mm256_cvtepi16_epi32(load_vector<__m128i>(p)));
  }
  HALFSTEP_INLINE Halves load_bytes(const u8* p) {
    return bit_cast<Halves>(_mm256_cvtepu8_epi16(load_vector<__m128i>(p)));
  }
  HALFSTEP_INLINE void store_bytes(u8* p, Halves x) {
    const auto lanes = bit_cast<__m256i>(x);
    store_vector(
        p, _mm_packus_epi16(_mm256_castsi256_si128(lanes), _mm256_extracti128_si256(lanes, 1)));
  }
  HALFSTEP_INLINE Floats load_half(const math::Half* p) {
    return _mm256_cvtph_ps(load_vector<__m128i>(p));
  }
  HALFSTEP_INLINE void store_half(math::Half* p, Floats x) {
    store_vector(p, _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
  }
  HALFSTEP_INLINE void store_upper(void* p, Words x) {
    const auto shifted = bit_cast<__m256i>(x >> 16);
    store_vector(
        p, _mm_packus_epi32(_mm256_castsi256_si128(shifted), _mm256_extracti128_si256(shifted, 1)));
  }
  HALFSTEP_INLINE void store_halves(math::BFloat* high, Words upper, u16* low, Words lower) {
    const __m256i pairs =
        _mm256_blend_epi16(bit_cast<__m256i>(lower), bit_cast<__m256i>(upper), 0xAA);
    const __m256i lows_first = _mm256_broadcastsi128_si256(
        _mm_setr_epi8(0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15));
    const __m256i sorted = _mm256_permute4x64_epi64(_mm256_shuffle_epi8(pairs, lows_first), 0xD8);
    store_vector(low, _mm256_castsi256_si128(sorted));
    store_vector(high, _mm256_extracti128_si256(sorted, 1));
  }
  HALFSTEP_INLINE Floats through_half(Floats x) {
    return _mm256_cvtph_ps(_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
  }
  HALFSTEP_INLINE Doubles load_wide(const float* p) { return _mm256_cvtps_pd(_mm_loadu_ps(p)); }
  HALFSTEP_INLINE Doubles load_wide(const math::Half* p) {
    return _mm256_cvtps_pd(_mm_cvtph_ps(_mm_loadu_si64(p)));
  }
  HALFSTEP_INLINE Doubles load_wide(const math::BFloat* p) {
    return _mm256_cvtps_pd(_mm_castsi128_ps(_mm_unpacklo_epi16(__m128i{}, _mm_loadu_si64(p))));
  }
  HALFSTEP_INLINE Longs multiply_lower(Longs a, Longs b) {
    return bit_cast<Longs>(_mm256_mul_epu32(bit_cast<__m256i>(a), bit_cast<__m256i>(b)));
  }
  HALFSTEP_INLINE Doubles add_square(Doubles sum, Doubles x) { return _mm256_fmadd_pd(x, x, sum); }
};

}  // namespace
}  // namespace halfstep::cpu

template <>
struct halfstep::math::LanesOf<halfstep::cpu::Floats> {
  using Type = cpu::VectorLanes<cpu::Avx2Lanes>;
};
