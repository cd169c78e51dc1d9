// Vector operations for AVX-512 F, BW, DQ and VL.
#pragma once

#include <immintrin.h>

#include "backend/cpu/vector.h"

namespace halfstep::cpu {
namespace {

using Ints8 = i32 __attribute__((vector_size(32)));

struct Avx512Lanes : PortableLanes {
  HALFSTEP_INLINE Floats sqrt(Floats x) { return _mm512_sqrt_ps(x); }
  HALFSTEP_INLINE bool any_beyond(Floats x, float limit) {
    return _mm512_cmp_ps_mask(abs(x), _mm512_set1_ps(limit), _CMP_NLE_UQ) != 0;
  }
  HALFSTEP_INLINE Words load_signed(const void* p) {
    return bit_cast<Words>(_mm512_cvtepi16_epi32(load_vector<__m256i>(p)));
  }
  HALFSTEP_INLINE Halves load_bytes(const u8* p) {
    return bit_cast<Halves>(_mm512_cvtepu8_epi16(load_vector<__m256i>(p)));
  }
  HALFSTEP_INLINE void store_bytes(u8* p, Halves x) {
    store_vector(p, _mm512_cvtepi16_epi8(bit_cast<__m512i>(x)));
  }
  HALFSTEP_INLINE void store_upper(void* p, Words x) {
    constexpr ShortPairs kPick{1, 3, 5, 7, 9, 11, 13, 15, 17, 19, 21, 23, 25, 27, 29, 31};
    store_vector(p, _mm512_castsi512_si256(
                        _mm512_permutexvar_epi16(bit_cast<__m512i>(kPick), bit_cast<__m512i>(x))));
  }
  HALFSTEP_INLINE Floats load_half(const math::Half* p) {
    return _mm512_cvtph_ps(load_vector<__m256i>(p));
  }
  HALFSTEP_INLINE void store_half(math::Half* p, Floats x) {
    store_vector(p, _mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
  }
  HALFSTEP_INLINE void store_halves(math::BFloat* high, Words upper, u16* low, Words lower) {
    constexpr ShortPairs kPick{0,  2,  4,  6,  8,  10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30,
                               33, 35, 37, 39, 41, 43, 45, 47, 49, 51, 53, 55, 57, 59, 61, 63};
    const __m512i sorted = _mm512_permutex2var_epi16(
        bit_cast<__m512i>(lower), bit_cast<__m512i>(kPick), bit_cast<__m512i>(upper));
    store_vector(low, _mm512_castsi512_si256(sorted));
    store_vector(high, _mm512_extracti64x4_epi64(sorted, 1));
  }
  HALFSTEP_INLINE Floats through_half(Floats x) {
    return _mm512_cvtph_ps(_mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
  }
  HALFSTEP_INLINE Doubles load_wide(const float* p) { return _mm512_cvtps_pd(_mm256_loadu_ps(p)); }
  HALFSTEP_INLINE Doubles load_wide(const math::Half* p) {
    return _mm512_cvtps_pd(_mm256_cvtph_ps(load_vector<__m128i>(p)));
  }
  HALFSTEP_INLINE Doubles load_wide(const math::BFloat* p) {
    // The broadcast is part of the load, so one shuffle puts each element in a float's upper half.
    constexpr Ints8 kSpread{0x0100'8080, 0x0302'8080, 0x0504'8080, 0x0706'8080,
                            0x0908'8080, 0x0B0A'8080, 0x0D0C'8080, 0x0F0E'8080};
    const __m256i twice = _mm256_broadcastsi128_si256(load_vector<__m128i>(p));
    return _mm512_cvtps_pd(
        bit_cast<__m256>(_mm256_shuffle_epi8(twice, bit_cast<__m256i>(kSpread))));
  }
  HALFSTEP_INLINE Longs multiply_lower(Longs a, Longs b) {
    return bit_cast<Longs>(_mm512_mul_epu32(bit_cast<__m512i>(a), bit_cast<__m512i>(b)));
  }
  HALFSTEP_INLINE Doubles add_square(Doubles sum, Doubles x) { return _mm512_fmadd_pd(x, x, sum); }
};

}  // namespace
}  // namespace halfstep::cpu

template <>
struct halfstep::math::LanesOf<halfstep::cpu::Floats> {
  using Type = cpu::VectorLanes<cpu::Avx512Lanes>;
};
