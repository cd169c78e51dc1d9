// What the kernels share: launching, and reading and writing eight elements at a time.
#pragma once

#include "backend/cuda/kernels.h"
#include "backend/cuda/runtime.h"

namespace halfstep::cuda {

inline constexpr int kThreads = 256;
inline constexpr int kWarp = 32;
inline constexpr unsigned kWholeWarp = 0xFFFFFFFFU;
/// The elements that a thread takes at once: 16 bytes of a 16-bit type.
inline constexpr int kPack = 8;

using Counter = unsigned long long;  // The type that CUDA's atomics take.

template <class... Params, class... Args>
void launch(void (*kernel)(Params...), i64 blocks, cudaStream_t stream, const Args&... args) {
  if (blocks == 0) return;
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(static_cast<unsigned>(blocks));
  config.blockDim = dim3(kThreads);
  config.stream = stream;
  HALFSTEP_CUDA(cudaLaunchKernelEx(&config, kernel, args...));
}

/// A pointer read from a table. The compiler cannot know that it leads to global memory.
template <class T>
static __device__ __forceinline__ T* in_global(void* p) {
#ifdef __CUDA_ARCH__
  __builtin_assume(__isGlobal(p));
#endif
  return static_cast<T*>(p);
}

static __device__ __forceinline__ Counter* as_counter(u64* p) {
  return reinterpret_cast<Counter*>(p);
}

/// Adds all threads' counts with one atomic. The whole warp must call it.
static __device__ __forceinline__ void add_from_warp(u64* total, Counter count) {
  for (int distance = kWarp / 2; distance > 0; distance /= 2) {
    count += __shfl_xor_sync(kWholeWarp, count, distance);
  }
  if (threadIdx.x % kWarp == 0 && count != 0) atomicAdd(as_counter(total), count);
}

/// As math::with_element, less the type that a plain tensor cannot have.
template <bool kPlain, class Visit>
static __device__ __forceinline__ void with_type(DType dtype, const Visit& visit) {
  math::with_element(dtype, [&]<class T>(T element) {
    if constexpr (!kPlain || sizeof(T) <= 4) visit(element);
  });
}

/// An operand's elements from `first` on.
template <class T, bool kPlain = false>
struct Elements {
  __device__ __forceinline__ Elements(const Operand& operand, const StridedLayout* layouts,
                                      i64 start)
      : data(in_global<T>(operand.data)),
        strided(kPlain || operand.strided == kContiguous ? nullptr : layouts + operand.strided),
        first(start) {}

  __device__ __forceinline__ T* at(i64 i) const {
    return data + (strided == nullptr ? first + i : offset_of(*strided, first + i));
  }

  T* data;
  const StridedLayout* strided;
  i64 first;
};

template <bool kPlain>
static __device__ __forceinline__ void count_faults(const StepArgs& args, const Chunk& chunk) {
  const Segment& segment = args.segments[chunk.segment];
  const Operand& gradient = args.gradients[chunk.segment];
  const double limit = args.groups[segment.group].limit;
  math::Faults found{};
  with_type<kPlain>(gradient.dtype, [&]<class T>(T) {
    const Elements<T, kPlain> elements(gradient, args.layouts, segment.begin + chunk.first);
#pragma unroll 1
    for (int i = static_cast<int>(threadIdx.x); i < chunk.count; i += kThreads) {
      math::count_fault(found, math::Lanes<double>::load(elements.at(i)), limit);
    }
  });
  math::Faults& total = args.faults[chunk.segment];
  add_from_warp(&total.nans, found.nans);
  add_from_warp(&total.infs, found.infs);
  add_from_warp(&total.too_large, found.too_large);
}

template <class T>
struct alignas(16) Pack {
  T at[kPack];
};

static __device__ __forceinline__ bool is_wide_aligned(const void* p) {
  return reinterpret_cast<u64>(p) % sizeof(uint4) == 0;
}

/// A pack as the registers that hold it.
template <class T>
struct Words {
  static constexpr int kCount = sizeof(Pack<T>) / sizeof(uint4);
  uint4 at[kCount];
};

/// Keeps the compiler from giving each 16-bit element a register of its own until it is used.
template <class T>
static __device__ __forceinline__ Pack<T> held_packed(Words<T> words) {
#ifdef __CUDA_ARCH__
  if constexpr (sizeof(T) == 2) {
    uint4& w = words.at[0];
    asm volatile("" : "+r"(w.x), "+r"(w.y), "+r"(w.z), "+r"(w.w));
  }
#endif
  return bit_cast<Pack<T>>(words);
}

// Explicit default cache policies: for sm_100, nvcc splits plain accesses in a long kernel.

static __device__ __forceinline__ uint4 load_16_bytes(const uint4* p) {
#ifdef __CUDA_ARCH__
  return __ldca(p);
#else
  return *p;
#endif
}

static __device__ __forceinline__ void store_16_bytes(uint4* p, uint4 bytes) {
#ifdef __CUDA_ARCH__
  __stwb(p, bytes);
#else
  *p = bytes;
#endif
}

template <class T>
static __device__ __forceinline__ Words<T> load_words(const T* p) {
  Words<T> words;
#pragma unroll
  for (int i = 0; i < Words<T>::kCount; ++i)
    words.at[i] = load_16_bytes(reinterpret_cast<const uint4*>(p) + i);
  return words;
}

template <class T>
static __device__ __forceinline__ Pack<T> load_wide(const T* p) {
  return held_packed(load_words(p));
}

template <class T>
static __device__ __forceinline__ void store_wide(T* p, const Pack<T>& pack) {
  const auto words = bit_cast<Words<T>>(pack);
#pragma unroll
  for (int i = 0; i < Words<T>::kCount; ++i)
    store_16_bytes(reinterpret_cast<uint4*>(p) + i, words.at[i]);
}

/// Loads from the caller's tensors, which may be unaligned.
template <class T>
static __device__ __forceinline__ Pack<T> load_pack(const T* p) {
  Words<T> words;
  if (is_wide_aligned(p)) {
    words = load_words(p);
  } else {
    Pack<T> pack;
#pragma unroll
    for (int i = 0; i < kPack; ++i) pack.at[i] = p[i];
    words = bit_cast<Words<T>>(pack);
  }
  return held_packed(words);
}

template <class T>
static __device__ __forceinline__ void store_pack(T* p, const Pack<T>& pack) {
  if (is_wide_aligned(p)) return store_wide(p, pack);
#pragma unroll
  for (int i = 0; i < kPack; ++i) p[i] = pack.at[i];
}

}  // namespace halfstep::cuda
