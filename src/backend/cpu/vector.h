// The vector types of the target being compiled, and what the compiler can do with them unaided.
// Each target's header replaces the operations for which it has better instructions.
#pragma once

#include "math/lanes.h"

namespace halfstep::cpu {
namespace {  // Each target needs types and functions of its own.

constexpr int kWidth = HALFSTEP_WIDTH;

using Floats = float __attribute__((vector_size(4 * kWidth)));
using Words = u32 __attribute__((vector_size(4 * kWidth)));
using Ints = i32 __attribute__((vector_size(4 * kWidth)));
using Shorts = std::int16_t __attribute__((vector_size(2 * kWidth)));
using ShortPairs = std::int16_t __attribute__((vector_size(4 * kWidth)));
/// One register of 16-bit lanes, twice as many as Floats has; Bytes has as many 8-bit lanes.
using Halves = u16 __attribute__((vector_size(4 * kWidth)));
using Bytes = u8 __attribute__((vector_size(2 * kWidth)));
using SignedBytes = std::int8_t __attribute__((vector_size(2 * kWidth)));
/// One register of doubles, so half as many lanes as Floats.
using Doubles = double __attribute__((vector_size(4 * kWidth)));
using Longs = u64 __attribute__((vector_size(4 * kWidth)));

template <class Vector>
HALFSTEP_INLINE Vector load_vector(const void* p) {
  Vector vector;
  __builtin_memcpy(&vector, p, sizeof vector);
  return vector;
}

template <class Vector>
HALFSTEP_INLINE void store_vector(void* p, Vector vector) {
  __builtin_memcpy(p, &vector, sizeof vector);
}

struct PortableLanes {
  using Bits = Words;

  HALFSTEP_INLINE Floats sqrt(Floats x) {
    for (int i = 0; i < kWidth; ++i) x[i] = __builtin_sqrtf(x[i]);
    return x;
  }
  /// Not inlined, since on x86 each lane is a call of the C library.
  __attribute__((noinline)) static Floats fma(Floats a, Floats b, Floats c) {
    for (int i = 0; i < kWidth; ++i) a[i] = __builtin_fmaf(a[i], b[i], c[i]);
    return a;
  }
  HALFSTEP_INLINE Floats abs(Floats x) {
    return bit_cast<Floats>(bit_cast<Words>(x) & ~math::kSignBit);
  }
  HALFSTEP_INLINE bool any_beyond(Floats x, float limit) {
    const Ints within = abs(x) <= limit;
    i32 all = -1;
    for (int i = 0; i < kWidth; ++i) all &= within[i];
    return all == 0;
  }

  HALFSTEP_INLINE Words load_signed(const void* p) {
    return bit_cast<Words>(__builtin_convertvector(load_vector<Shorts>(p), Ints));
  }
  HALFSTEP_INLINE Halves load_bytes(const u8* p) {
    return __builtin_convertvector(load_vector<Bytes>(p), Halves);
  }
  HALFSTEP_INLINE Halves load_signed_bytes(const u8* p) {
    return __builtin_convertvector(load_vector<SignedBytes>(p), Halves);
  }
  /// Stores two vectors of lanes that are under 256.
  HALFSTEP_INLINE void store_bytes(u8* p, Halves a, Halves b) {
    store_vector(p, __builtin_convertvector(a, Bytes));
    store_vector(p + sizeof(Bytes), __builtin_convertvector(b, Bytes));
  }
  /// The upper halves of each word of `even` and `odd`, in turn.
  HALFSTEP_INLINE Halves upper_halves(Words even, Words odd) {
    return bit_cast<Halves>((even >> 16) | (odd & 0xFFFF0000U));
  }
  HALFSTEP_INLINE Halves lower_halves(Words even, Words odd) {
    return bit_cast<Halves>((even & 0xFFFFU) | (odd << 16));
  }
  /// Whether any lane has all of `bits`.
  HALFSTEP_INLINE bool any_has(Halves x, u16 bits) {
    const auto found = bit_cast<Longs>((x & bits) == bits);
    u64 any = 0;
    for (int i = 0; i < kWidth / 2; ++i) any |= found[i];
    return any != 0;
  }
  HALFSTEP_INLINE Floats load_bfloat(const math::BFloat* p) {
    return bit_cast<Floats>(load_signed(p) << 16);
  }
  HALFSTEP_INLINE Floats load_half(const math::Half* p) {
    return math::widen_half<Floats>(load_signed(p));
  }
  HALFSTEP_INLINE void store_shorts(void* p, Words x) {
    store_vector(p, __builtin_convertvector(x, Shorts));
  }
  HALFSTEP_INLINE void store_half(math::Half* p, Floats x) {
    store_shorts(p, math::narrow_to_half<Words>(x));
  }
  HALFSTEP_INLINE void store_upper(void* p, Words x) { store_shorts(p, x >> 16); }
  HALFSTEP_INLINE void store_halves(math::BFloat* high, Words upper, u16* low, Words lower) {
    store_shorts(high, upper >> 16);
    store_shorts(low, lower);
  }
  HALFSTEP_INLINE Floats through_half(Floats x) {
    return math::widen_half<Floats>(math::narrow_to_half<Words>(x));
  }

  HALFSTEP_INLINE Doubles load_wide(const float* p) {
    Doubles x{};
    for (int i = 0; i < kWidth / 2; ++i) x[i] = p[i];
    return x;
  }
  HALFSTEP_INLINE Doubles abs_wide(Doubles x) {
    return bit_cast<Doubles>(bit_cast<Longs>(x) & ~(u64{1} << 63));
  }
  /// The whole products of the lanes' lower halves.
  HALFSTEP_INLINE Longs multiply_lower(Longs a, Longs b) {
    return (a & 0xFFFFFFFFU) * (b & 0xFFFFFFFFU);
  }
  /// A float32's square is exact in float64, so a target may fuse this.
  HALFSTEP_INLINE Doubles add_square(Doubles sum, Doubles x) { return sum + x * x; }
};

struct PortableWords : math::BasicLanes<Words> {
  HALFSTEP_INLINE Words multiply_halves(Words a, Words b) {
    return bit_cast<Words>(bit_cast<Halves>(a) * bit_cast<Halves>(b));
  }
};

/// Completes a target's operations into what the formulas expect.
template <class Target>
struct VectorLanes : Target {
  HALFSTEP_INLINE Floats load(const float* p) { return load_vector<Floats>(p); }
  HALFSTEP_INLINE Floats load(const math::Half* p) { return Target::load_half(p); }
  HALFSTEP_INLINE Floats load(const math::BFloat* p) { return Target::load_bfloat(p); }
  HALFSTEP_INLINE Floats load(const double* p) {
    Floats x{};
    for (int i = 0; i < kWidth; ++i) x[i] = static_cast<float>(p[i]);
    return x;
  }
  HALFSTEP_INLINE void store(float* p, Floats x) { store_vector(p, x); }
  HALFSTEP_INLINE void store(math::Half* p, Floats x) { Target::store_half(p, x); }
  HALFSTEP_INLINE void store(math::BFloat* p, Floats x) {
    Target::store_upper(p, math::narrow_to_bfloat<Words>(x));
  }
};

/// Makes the compiler store `x`, and load it again where it is next used.
template <class T>
HALFSTEP_INLINE void through_memory(T& x) {
  asm("" : "+m"(x));
}

}  // namespace
}  // namespace halfstep::cpu
