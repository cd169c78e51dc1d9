// Definitions that let one header compile for a scalar, a CPU vector and a CUDA thread.
#pragma once

#include <cstdint>

// Shared functions are always inlined and never exported. Otherwise the linker could hand the
// AVX-512 copy of one to the baseline path.
#ifdef __CUDACC__
#define HALFSTEP_INLINE static __host__ __device__ __forceinline__
#else
#define HALFSTEP_INLINE static inline __attribute__((always_inline))
#endif

namespace halfstep {

using i32 = std::int32_t;
using i64 = std::int64_t;
using u8 = std::uint8_t;
using u16 = std::uint16_t;
using u32 = std::uint32_t;
using u64 = std::uint64_t;

template <class To, class From>
HALFSTEP_INLINE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  __builtin_memcpy(&to, &from, sizeof to);
  return to;
}

template <class T>
HALFSTEP_INLINE T smaller(T a, T b) {
  return a < b ? a : b;
}

template <class T>
HALFSTEP_INLINE T larger(T a, T b) {
  return a > b ? a : b;
}

HALFSTEP_INLINE i64 divide_up(i64 count, i64 size) { return (count + size - 1) / size; }

}  // namespace halfstep
