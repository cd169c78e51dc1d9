// Vector operations for AVX2, with FMA and F16C.
#pragma once

#include <immintrin.h>

#include "backend/cpu/vector.h"

namespace halfstep::cpu {
namespace {

struct Avx2Lanes : PortableLanes {
  HALFSTEP_INLINE Floats sqrt(Floats x) { return _mm256_sqrt_ps(x); }
  HALFSTEP_INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
  HALFSTEP_INLINE bool any_beyond(Floats x, float limit) {
    return _mm256_movemask_ps(_mm256_cmp_ps(abs(x), _mm256_set1_ps(limit), _CMP_NLE_UQ)) != 0;
  }
  HALFSTEP_INLINE Words load_signed(const void* p) {
    return bit_cast<Words>(_mm256_cvtepi16_epi32(load_vector<__m128i>(p)));
  }
  HALFSTEP_INLINE Halves load_bytes(const u8* p) {
    return bit_cast<Halves>(_mm256_cvtepu8_epi16(load_vector<__m128i>(p)));
  }
  HALFSTEP_INLINE Halves load_signed_bytes(const u8* p) {
    return bit_cast<Halves>(_mm256_cvtepi8_epi16(load_vector<__m128i>(p)));
  }
  HALFSTEP_INLINE void store_bytes(u8* p, Halves a, Halves b) {
    const __m256i mixed = _mm256_packus_epi16(bit_cast<__m256i>(a), bit_cast<__m256i>(b));
    store_vector(p, _mm256_permute4x64_epi64(mixed, 0xD8));
  }
  HALFSTEP_INLINE Halves upper_halves(Words even, Words odd) {
    return bit_cast<Halves>(
        _mm256_blend_epi16(bit_cast<__m256i>(even >> 16), bit_cast<__m256i>(odd), 0xAA));
  }
  HALFSTEP_INLINE Halves lower_halves(Words even, Words odd) {
    return bit_cast<Halves>(
        _mm256_blend_epi16(bit_cast<__m256i>(even), bit_cast<__m256i>(odd << 16), 0xAA));
  }
  HALFSTEP_INLINE bool any_has(Halves x, u16 bits) {
    return _mm256_movemask_epi8(bit_cast<__m256i>((x & bits) == bits)) != 0;
  }
  HALFSTEP_INLINE Floats load_bfloat(const math::BFloat* p) {
    // The broadcast is part of the load, so one shuffle puts each element in a float's upper half.
    constexpr Ints kSpread{0x0100'8080, 0x0302'8080, 0x0504'8080, 0x0706'8080,
                           0x0908'8080, 0x0B0A'8080, 0x0D0C'8080, 0x0F0E'8080};
    const __m256i twice = _mm256_broadcastsi128_si256(load_vector<__m128i>(p));
    return bit_cast<Floats>(_mm256_shuffle_epi8(twice, bit_cast<__m256i>(kSpread)));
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
  HALFSTEP_INLINE Longs multiply_lower(Longs a, Longs b) {
    return bit_cast<Longs>(_mm256_mul_epu32(bit_cast<__m256i>(a), bit_cast<__m256i>(b)));
  }
  HALFSTEP_INLINE Doubles add_square(Doubles sum, Doubles x) { return _mm256_fmadd_pd(x, x, sum); }
};

struct Avx2Words : PortableWords {
  HALFSTEP_INLINE Words zero_unless(Words test, u32 bits, Words x) {
    return bit_cast<Words>(_mm256_sign_epi32(bit_cast<__m256i>(x), bit_cast<__m256i>(test & bits)));
  }
};

struct Avx2Halves {
  HALFSTEP_INLINE Halves zero_unless(Halves test, u16 bits, Halves x) {
    return bit_cast<Halves>(
        _mm256_sign_epi16(bit_cast<__m256i>(x), bit_cast<__m256i>(test & bits)));
  }
  HALFSTEP_INLINE Halves excess(Halves x, Halves least) {
    return bit_cast<Halves>(_mm256_subs_epu16(bit_cast<__m256i>(x), bit_cast<__m256i>(least)));
  }
};

}  // namespace
}  // namespace halfstep::cpu

template <>
struct halfstep::math::LanesOf<halfstep::cpu::Floats> {
  using Type = cpu::VectorLanes<cpu::Avx2Lanes>;
};

template <>
struct halfstep::math::LanesOf<halfstep::cpu::Words> {
  using Type = cpu::Avx2Words;
};

template <>
struct halfstep::math::LanesOf<halfstep::cpu::Halves> {
  using Type = cpu::Avx2Halves;
};
