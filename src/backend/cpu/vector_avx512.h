// Vector operations for AVX-512 F, BW, DQ and VL.
#pragma once

#include <immintrin.h>

#include "backend/cpu/vector.h"

namespace halfstep::cpu {
namespace {

struct Avx512Lanes : PortableLanes {
  HALFSTEP_INLINE Floats sqrt(Floats x) { return _mm512_sqrt_ps(x); }
  HALFSTEP_INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
  HALFSTEP_INLINE bool any_beyond(Floats x, float limit) {
    return _mm512_cmp_ps_mask(abs(x), _mm512_set1_ps(limit), _CMP_NLE_UQ) != 0;
  }
  HALFSTEP_INLINE Words load_signed(const void* p) {
    return bit_cast<Words>(_mm512_cvtepi16_epi32(load_vector<__m256i>(p)));
  }
  HALFSTEP_INLINE Halves load_bytes(const u8* p) {
    return bit_cast<Halves>(_mm512_cvtepu8_epi16(load_vector<__m256i>(p)));
  }
  HALFSTEP_INLINE Halves load_signed_bytes(const u8* p) {
    return bit_cast<Halves>(_mm512_cvtepi8_epi16(load_vector<__m256i>(p)));
  }
  HALFSTEP_INLINE void store_bytes(u8* p, Halves a, Halves b) {
    const __m512i mixed = _mm512_packus_epi16(bit_cast<__m512i>(a), bit_cast<__m512i>(b));
    store_vector(p, _mm512_permutexvar_epi64(_mm512_setr_epi64(0, 2, 4, 6, 1, 3, 5, 7), mixed));
  }
  /// `kept`, but for the bytes in `mask`, which come from the other half of their word in `moved`.
  HALFSTEP_INLINE Halves merged(Words kept, __mmask64 mask, Words moved) {
    const __m512i swap = _mm512_set4_epi32(0x0D0C0F0E, 0x09080B0A, 0x05040706, 0x01000302);
    return bit_cast<Halves>(
        _mm512_mask_shuffle_epi8(bit_cast<__m512i>(kept), mask, bit_cast<__m512i>(moved), swap));
  }
  HALFSTEP_INLINE Halves upper_halves(Words even, Words odd) {
    return merged(odd, 0x3333333333333333U, even);
  }
  HALFSTEP_INLINE Halves lower_halves(Words even, Words odd) {
    return merged(even, 0xCCCCCCCCCCCCCCCCU, odd);
  }
  HALFSTEP_INLINE bool any_has(Halves x, u16 bits) {
    return _mm512_cmpeq_epi16_mask(bit_cast<__m512i>(x & bits),
                                   bit_cast<__m512i>(Halves{} + bits)) != 0;
  }
  HALFSTEP_INLINE void store_upper(void* p, Words x) {
    constexpr ShortPairs kPick{1, 3, 5, 7, 9, 11, 13, 15, 17, 19, 21, 23, 25, 27, 29, 31};
    store_vector(p, _mm512_castsi512_si256(
                        _mm512_permutexvar_epi16(bit_cast<__m512i>(kPick), bit_cast<__m512i>(x))));
  }
  HALFSTEP_INLINE Floats load_bfloat(const math::BFloat* p) {
    constexpr ShortPairs kSpread{0, 0, 0, 1, 0, 2,  0, 3,  0, 4,  0, 5,  0, 6,  0, 7,
                                 0, 8, 0, 9, 0, 10, 0, 11, 0, 12, 0, 13, 0, 14, 0, 15};
    return bit_cast<Floats>(_mm512_maskz_permutexvar_epi16(
        0xAAAAAAAAU, bit_cast<__m512i>(kSpread), _mm512_castsi256_si512(load_vector<__m256i>(p))));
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
  HALFSTEP_INLINE Longs multiply_lower(Longs a, Longs b) {
    return bit_cast<Longs>(_mm512_mul_epu32(bit_cast<__m512i>(a), bit_cast<__m512i>(b)));
  }
  HALFSTEP_INLINE Doubles add_square(Doubles sum, Doubles x) { return _mm512_fmadd_pd(x, x, sum); }
};

struct Avx512Words : PortableWords {
  HALFSTEP_INLINE Words zero_unless(Words test, u32 bits, Words x) {
    const auto has =
        _mm512_test_epi32_mask(bit_cast<__m512i>(test), bit_cast<__m512i>(Words{} + bits));
    return bit_cast<Words>(_mm512_maskz_mov_epi32(has, bit_cast<__m512i>(x)));
  }
};

struct Avx512Halves {
  HALFSTEP_INLINE Halves zero_unless(Halves test, u16 bits, Halves x) {
    const auto has =
        _mm512_test_epi16_mask(bit_cast<__m512i>(test), bit_cast<__m512i>(Halves{} + bits));
    return bit_cast<Halves>(_mm512_maskz_mov_epi16(has, bit_cast<__m512i>(x)));
  }
  HALFSTEP_INLINE Halves excess(Halves x, Halves least) {
    return bit_cast<Halves>(_mm512_subs_epu16(bit_cast<__m512i>(x), bit_cast<__m512i>(least)));
  }
};

}  // namespace
}  // namespace halfstep::cpu

template <>
struct halfstep::math::LanesOf<halfstep::cpu::Floats> {
  using Type = cpu::VectorLanes<cpu::Avx512Lanes>;
};

template <>
struct halfstep::math::LanesOf<halfstep::cpu::Words> {
  using Type = cpu::Avx512Words;
};

template <>
struct halfstep::math::LanesOf<halfstep::cpu::Halves> {
  using Type = cpu::Avx512Halves;
};
