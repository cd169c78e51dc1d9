// The CUDA language, for a C++ compiler.
#pragma once

#include <cstdint>
#include <cstring>
#include <source_location>

// NOLINTBEGIN(bugprone-reserved-identifier)
#define __global__
#define __device__
#define __host__
#define __grid_constant__
#define __forceinline__ inline __attribute__((always_inline))
// Empty, since the standard library spells an attribute this way.
#define __noinline__
#define __launch_bounds__(...)
// Thread-local storage can be found at run time, and so be filled with garbage for each block.
#define __shared__ thread_local

struct uint3 {
  unsigned x, y, z;
};

struct alignas(16) uint4 {
  unsigned x, y, z, w;
};

struct dim3 {
  constexpr dim3(unsigned width = 1, unsigned height = 1, unsigned depth = 1) noexcept
      : x(width), y(height), z(depth) {}
  unsigned x, y, z;
};

extern uint3 threadIdx, blockIdx;
extern dim3 blockDim, gridDim;

namespace emulator {

using Site = std::source_location;

[[noreturn]] void fault(const char* what, const Site& site = Site::current());
void block_barrier(const Site& site);
/// Waits for the lanes in `mask`, and gives the `value` of lane `source`.
std::uint64_t exchange(unsigned mask, std::uint64_t value, unsigned source, const Site& site);
void warp_barrier(unsigned mask, const Site& site);
/// Stores the result of an atomic operation, and gives the old value.
unsigned long long replace(unsigned long long* address, unsigned long long value, const Site& site);

/// A source beyond the caller's group of `width` lanes gives its own value.
template <class T>
T shuffle(unsigned mask, T value, unsigned source, unsigned width, const Site& site) {
  static_assert(sizeof value == 4 || sizeof value == 8);
  const unsigned lane = threadIdx.x % 32;
  std::uint64_t bits = 0;
  std::memcpy(&bits, &value, sizeof value);
  bits = exchange(mask, bits, source / width > lane / width ? lane : source, site);
  std::memcpy(&value, &bits, sizeof value);
  return value;
}

}  // namespace emulator

inline void __syncthreads(const emulator::Site& site = emulator::Site::current()) {
  emulator::block_barrier(site);
}

inline void __syncwarp(unsigned mask = ~0U,
                       const emulator::Site& site = emulator::Site::current()) {
  emulator::warp_barrier(mask, site);
}

template <class T>
T __shfl_xor_sync(unsigned mask, T value, int lanes, int width = 32,
                  const emulator::Site& site = emulator::Site::current()) {
  return emulator::shuffle(mask, value, (threadIdx.x % 32) ^ lanes, width, site);
}

template <class T>
T __shfl_down_sync(unsigned mask, T value, unsigned lanes, int width = 32,
                   const emulator::Site& site = emulator::Site::current()) {
  return emulator::shuffle(mask, value, threadIdx.x % 32 + lanes, width, site);
}

template <class T>
T __ldg(const T* address, const emulator::Site& site = emulator::Site::current()) {
  if (reinterpret_cast<std::uintptr_t>(address) % sizeof(T) != 0) {
    emulator::fault("a misaligned load", site);
  }
  T value;
  std::memcpy(&value, address, sizeof value);
  return value;
}

/// Each of the selector's four digits picks one of the eight bytes of `low` and `high`.
inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
  const std::uint64_t bytes = std::uint64_t{high} << 32 | low;
  unsigned picked = 0;
  for (int i = 0; i < 4; ++i) picked |= (bytes >> (selector >> 4 * i & 7) * 8 & 0xFF) << 8 * i;
  return picked;
}

/// The larger upper half, and the larger lower half.
inline unsigned __vmaxu2(unsigned a, unsigned b) {
  return ((a > b ? a : b) & 0xFFFF0000U) | ((a << 16 > b << 16 ? a : b) & 0xFFFFU);
}
// NOLINTEND(bugprone-reserved-identifier)

// One thread runs at a time, and only barriers and shuffles switch to another.

inline unsigned long long atomicAdd(unsigned long long* address, unsigned long long value,
                                    const emulator::Site& site = emulator::Site::current()) {
  return emulator::replace(address, *address + value, site);
}

inline double atomicAdd(double* address, double value,
                        const emulator::Site& site = emulator::Site::current()) {
  using Bits = unsigned long long;
  return __builtin_bit_cast(double,
                            emulator::replace(reinterpret_cast<Bits*>(address),
                                              __builtin_bit_cast(Bits, *address + value), site));
}

inline unsigned long long atomicMax(unsigned long long* address, unsigned long long value,
                                    const emulator::Site& site = emulator::Site::current()) {
  return emulator::replace(address, value > *address ? value : *address, site);
}
