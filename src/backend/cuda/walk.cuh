// How the kernels that only stream through memory go through a chunk, at any alignment.
//
// The chunk's body begins where its target is aligned, and is moved 16 bytes at a time. A source
// that is aligned otherwise is loaded in aligned words too, and shifted in registers. The few
// elements around the body go one by one, as do all of a strided tensor's.
#pragma once

#include "backend/cuda/device.cuh"
#include "math/master.h"

namespace halfstep::cuda {

/// This thread's number among those that share a chunk.
struct Worker {
  int number;
  int of;
};

/// For a chunk that `blocks` consecutive thread blocks share.
static __device__ __forceinline__ Worker worker_among(unsigned blocks) {
  return {static_cast<int>(blockIdx.x % blocks * kThreads + threadIdx.x),
          static_cast<int>(blocks * kThreads)};
}

/// A range of a chunk's elements, taken `width` at a time.
struct Body {
  int begin = 0;
  int end = 0;
  int width = kPack;
};

/// The longest body that is aligned in `count` elements of `size` bytes from `p` on.
static __device__ __forceinline__ Body aligned_body(const void* p, int size, int count,
                                                    int width = kPack) {
  const auto ahead = static_cast<int>(-reinterpret_cast<u64>(p) % sizeof(uint4));
  const int begin = smaller(ahead / size, count);
  return {begin, count - (count - begin) % width, width};
}

/// Shortens a body, so that a source's aligned words around it still lie within the chunk.
static __device__ __forceinline__ Body trimmed(Body body) {
  if (body.end - body.begin <= 2 * body.width) return {0, 0, body.width};
  return {body.begin + body.width, body.end - body.width, body.width};
}

/// The body for a source whose chunk starts at `from`.
template <class T>
static __device__ __forceinline__ Body fitted_to(const T* from, Body body) {
  return is_wide_aligned(from + body.begin) ? body : trimmed(body);
}

/// `kCount` 16-byte words from any even address, as the aligned words that cover them.
template <int kCount>
struct Covering {
  static __device__ __forceinline__ Covering load(const void* p) {
    const auto skip = static_cast<u32>(reinterpret_cast<u64>(p) % sizeof(uint4));
    const auto* first = reinterpret_cast<const uint4*>(static_cast<const char*>(p) - skip);
    Covering covering{{}, skip};
#pragma unroll
    for (int w = 0; w < kCount; ++w) covering.words[w] = load_16_bytes(first + w);
    if (skip != 0) covering.words[kCount] = load_16_bytes(first + kCount);
    return covering;
  }

  /// The bytes that were asked for. Each stage chooses between registers, since an index that is
  /// not a constant would put them in memory.
  template <class Result>
  __device__ __forceinline__ Result get() const {
    constexpr int kParts = 4 * kCount;
    static_assert(sizeof(Result) == sizeof(u32) * kParts);
    u32 parts[kParts + 4];
    __builtin_memcpy(parts, words, sizeof parts);
#pragma unroll
    for (int k = 0; k < kParts + 2; ++k) parts[k] = (skip & 8) != 0 ? parts[k + 2] : parts[k];
#pragma unroll
    for (int k = 0; k < kParts + 1; ++k) parts[k] = (skip & 4) != 0 ? parts[k + 1] : parts[k];
    // Only 16-bit elements can lie across the parts, and a pack of them is one word.
    if constexpr (kCount == 1) {
      const u32 selector = (skip & 2) != 0 ? 0x5432 : 0x3210;
#pragma unroll
      for (int k = 0; k < kParts; ++k) parts[k] = __byte_perm(parts[k], parts[k + 1], selector);
    }
    Result result;
    __builtin_memcpy(&result, parts, sizeof result);
    return result;
  }

  uint4 words[kCount + 1];
  u32 skip;
};

template <class T>
using CoveringPack = Covering<Words<T>::kCount>;

/// Calls `use(i, load(i))` for this thread's part of the body. It loads `kAtOnce` times before the
/// first use, to keep enough bytes under way.
template <int kAtOnce, class Load, class Use>
static __device__ __forceinline__ void walk_body(Body body, Worker worker, const Load& load,
                                                 const Use& use) {
  const int stride = worker.of * body.width;
#pragma unroll 1
  for (int i = body.begin + worker.number * body.width; i < body.end; i += kAtOnce * stride) {
    decltype(load(i)) held[kAtOnce];
    // Past the end it loads the first again: a branch here would let a use slip in between.
#pragma unroll
    for (int n = 0; n < kAtOnce; ++n)
      held[n] = load(i + n * stride < body.end ? i + n * stride : i);
#pragma unroll
    for (int n = 0; n < kAtOnce; ++n) {
      if (i + n * stride < body.end) use(i + n * stride, held[n]);
    }
  }
}

/// Calls `visit` with this thread's share of the `count` elements that lie outside the body.
template <class Visit>
static __device__ __forceinline__ void walk_edges(Body body, int count, Worker worker,
                                                  const Visit& visit) {
  const int length = body.end - body.begin;
#pragma unroll 1
  for (int i = worker.number; i < count - length; i += worker.of) {
    visit(i < body.begin ? i : i + length);
  }
}

/// Calls `visit(i, element)` for this thread's share of a tensor's chunk.
template <class T, class Visit>
static __device__ __forceinline__ void read_chunk(const Elements<T>& elements, int count,
                                                  Worker worker, const Visit& visit) {
  Body body;
  if constexpr (sizeof(T) <= 4) {
    const T* data = elements.data + elements.first;
    if (elements.strided == nullptr) body = aligned_body(data, sizeof(T), count);
    walk_body<4 / sizeof(T)>(
        body, worker, [&](int i) { return load_words(data + i); },
        [&](int i, const Words<T>& words) {
          const auto pack = bit_cast<Pack<T>>(words);
#pragma unroll
          for (int k = 0; k < kPack; ++k) visit(i + k, pack.at[k]);
        });
  }
  walk_edges(body, count, worker, [&](int i) { visit(i, *elements.at(i)); });
}

/// Reads the masters of a segment's chunk, whose weights may lie at any alignment.
template <class Weight, class M>
struct Masters {
  using Real = typename M::Real;
  using Extra = typename M::Extra;

  struct Held {
    CoveringPack<Weight> weights;
    Words<Extra> extra;
  };

  __device__ __forceinline__ Masters(const Segment& segment, const StridedLayout* layouts,
                                     i64 first)
      : weights(segment.weight, layouts, segment.begin + first),
        extra(M::kHasExtra && segment.extra != nullptr ? in_global<Extra>(segment.extra) + first
                                                       : nullptr) {}

  /// The body for `count` masters that go to or come from `other`.
  __device__ __forceinline__ Body body(const Real* other, int count) const {
    if (weights.strided != nullptr || !is_wide_aligned(extra) || !is_wide_aligned(other)) return {};
    return fitted_to(weights.at(0), {0, count - count % kPack});
  }

  __device__ __forceinline__ Held load(int i) const {
    return {CoveringPack<Weight>::load(weights.data + weights.first + i),
            extra != nullptr ? load_words(extra + i) : Words<Extra>{}};
  }

  __device__ __forceinline__ Pack<Real> of(const Held& held) const {
    const auto pack = held.weights.template get<Pack<Weight>>();
    const auto rests = bit_cast<Pack<Extra>>(held.extra);
    Pack<Real> masters;
#pragma unroll
    for (int k = 0; k < kPack; ++k) {
      masters.at[k] = extra != nullptr ? M::template load<Real>(pack.at + k, rests.at + k)
                                       : math::Lanes<Real>::load(pack.at + k);
    }
    return masters;
  }

  __device__ __forceinline__ Real at(int i) const {
    return math::master_at<M>(weights.at(i), extra, i);
  }

  Elements<Weight> weights;
  const Extra* extra;
};

/// Copies `count` masters, from element `first` of the segment on, to `out`.
static __device__ __forceinline__ void copy_masters(const Segment& segment,
                                                    const StridedLayout* layouts, i64 first,
                                                    int count, void* out, i64 out_first) {
  const Worker worker = worker_among(1);
  math::with_master(
      segment.weight.dtype, segment.whole_master, [&]<class Weight, class M>(Weight, M) {
        const Masters<Weight, M> masters(segment, layouts, first);
        auto* copy = in_global<typename M::Real>(out) + out_first;
        Body body;
        if constexpr (sizeof(Weight) <= 4) {
          body = masters.body(copy, count);
          walk_body<1>(
              body, worker, [&](int i) { return masters.load(i); },
              [&](int i, const auto& held) { store_wide(copy + i, masters.of(held)); });
        }
        walk_edges(body, count, worker, [&](int i) { copy[i] = masters.at(i); });
      });
}

/// A chunk of a tensor whose type is known only at run time.
struct Place {
  Operand tensor;
  i64 first;
};

/// Tests 32 bits of elements: not zero if an exponent is all ones. float64 takes float32's test,
/// which also suspects some finite values.
struct NonFiniteTest {
  __device__ __forceinline__ explicit NonFiniteTest(DType dtype)
      : exponents(dtype == DType::bfloat16  ? 0x7F807F80U
                  : dtype == DType::float16 ? 0x7C007C00U
                                            : 0x7F800000U),
        signs(dtype == DType::bfloat16 || dtype == DType::float16 ? 0x80008000U : 0x80000000U) {}

  __device__ __forceinline__ u32 operator()(u32 word) const {
    return ((word & exponents) + (exponents & ~(exponents << 1))) & signs;
  }

  u32 exponents;
  u32 signs;
};

/// Copies `count` elements, unchanged. If it `checks`, it returns the faults that this thread met.
static __device__ __forceinline__ math::Faults move_chunk(Place to, Place from, int count,
                                                          const StridedLayout* layouts,
                                                          Worker worker, bool checks) {
  const int size = element_size(from.tensor.dtype);
  char* target = in_global<char>(to.tensor.data) + to.first * size;
  const char* source = in_global<char>(from.tensor.data) + from.first * size;
  Body body;
  if (to.tensor.strided == kContiguous && from.tensor.strided == kContiguous) {
    body = aligned_body(target, size, count, static_cast<int>(sizeof(uint4)) / size);
    if (!is_wide_aligned(source + body.begin * size)) body = trimmed(body);
  }
  math::Faults faults{};
  const auto note = [&]<class T>(T element) {
    math::count_fault(faults, math::Lanes<double>::load(&element), math::kInfinity);
  };
  walk_edges(body, count, worker, [&](int i) {
    const i64 to_offset = offset_in(to.tensor, layouts, to.first + i);
    const i64 from_offset = offset_in(from.tensor, layouts, from.first + i);
    math::with_element(from.tensor.dtype, [&]<class T>(T) {
      const T element = in_global<T>(from.tensor.data)[from_offset];
      in_global<T>(to.tensor.data)[to_offset] = element;
      if (checks) note(element);
    });
  });

  const NonFiniteTest test(from.tensor.dtype);
  u32 suspect = 0;
  walk_body<2>(
      body, worker, [&](int i) { return Covering<1>::load(source + i * size); },
      [&](int i, const Covering<1>& covering) {
        const auto word = covering.get<uint4>();
        suspect |= test(word.x) | test(word.y) | test(word.z) | test(word.w);
        store_16_bytes(reinterpret_cast<uint4*>(target + i * size), word);
      });
  if (!checks || suspect == 0) return faults;
  // Faults are rare, so only a thread that may have met one goes back to count them.
#pragma unroll 1
  for (int i = body.begin + worker.number * body.width; i < body.end; i += worker.of * body.width) {
    math::with_element(from.tensor.dtype, [&]<class T>(T) {
#pragma unroll 1
      for (int k = 0; k < body.width; ++k) note(reinterpret_cast<const T*>(source)[i + k]);
    });
  }
  return faults;
}

}  // namespace halfstep::cuda
