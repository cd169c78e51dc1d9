// What the kernels share: launching, and reading and writing eight elements at a time.
#pragma once

#include <type_traits>

#include "backend/cuda/kernels.h"
#include "backend/cuda/runtime.h"

namespace halfstep::cuda {

inline constexpr int kThreads = 256;
inline constexpr int kWarp = 32;
inline constexpr int kWarps = kThreads / kWarp;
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

/// After this, tables and coefficients are read anew, which frees their registers in between.
static __device__ __forceinline__ void reread_tables() { asm volatile("" ::: "memory"); }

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

static __device__ __forceinline__ int element_size(DType floating) {
  return floating == DType::float64 ? 8 : floating == DType::float32 ? 4 : 2;
}

/// The offset of a tensor's element number `index`, in elements from its start.
static __device__ __forceinline__ i64 offset_in(const Operand& tensor, const StridedLayout* layouts,
                                                i64 index) {
  return tensor.strided == kContiguous ? index : offset_of(layouts[tensor.strided], index);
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

/// Where a plain chunk's arrays start. Kept in shared memory, they take up no registers.
struct Starts {
  void* gradient;
  void* weight;
  void* extra;
  void* moments[math::kMostMoments];
};

/// The address `bytes` into an array that may be absent.
static __device__ __forceinline__ void* advanced(void* array, i64 bytes) {
  return array == nullptr ? nullptr : static_cast<char*>(array) + bytes;
}

/// For the chunk that begins at element `first` of the segment.
static __device__ __forceinline__ Starts starts_of(const Segment& segment, const Operand& gradient,
                                                   i64 first, int moment_size) {
  const i64 index = segment.begin + first;
  Starts starts{advanced(gradient.data, index * element_size(gradient.dtype)),
                advanced(segment.weight.data, index * element_size(segment.weight.dtype)),
                advanced(segment.extra, first * (segment.weight.dtype == DType::float16 ? 4 : 2)),
                {}};
#pragma unroll
  for (int m = 0; m < math::kMostMoments; ++m) {
    starts.moments[m] = advanced(segment.moments[m], first * moment_size);
  }
  return starts;
}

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
template <bool kAligned, class T>
static __device__ __forceinline__ Words<T> load_pack(const T* p) {
  if constexpr (kAligned) {
    return load_words(p);
  } else {
    Pack<T> pack;
#pragma unroll
    for (int i = 0; i < kPack; ++i) pack.at[i] = p[i];
    return bit_cast<Words<T>>(pack);
  }
}

/// Calls `load` with `aligned` as a type. It must make all loads of an iteration, and begin and end
/// with a `load_pack`. The compiler then has two long branches with nothing to merge, and so cannot
/// move a load behind the use of another, as it does to save registers.
template <class Load>
static __device__ __forceinline__ void load_together(bool aligned, const Load& load) {
  if (aligned) return load(std::true_type{});
  load(std::false_type{});
}

/// Stores to the caller's tensors, which may be unaligned.
template <class T>
static __device__ __forceinline__ void store_pack(T* p, Pack<T> pack) {
  if (is_wide_aligned(p)) return store_wide(p, pack);
  // A loop, so that the aligned case jumps over it. Shifting keeps the pack in registers.
#pragma unroll 1
  for (int i = 0; i < kPack; ++i) {
    p[i] = pack.at[0];
#pragma unroll
    for (int k = 1; k < kPack; ++k) pack.at[k - 1] = pack.at[k];
  }
}

}  // namespace halfstep::cuda
