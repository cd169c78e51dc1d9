// The kernels behind DeviceOps. Where a list has few chunks, several thread blocks share each.
#include <type_traits>

#include "backend/cuda/jobs.h"
#include "backend/cuda/walk.cuh"
#include "math/elementwise.h"

namespace halfstep::cuda {
namespace {

/// What a thread block moves in one iteration. It is given no less.
constexpr i64 kBlockBytes = kThreads * 2 * sizeof(uint4);
constexpr i64 kMeansInBlock = kThreads * kPack * 2;

__device__ __forceinline__ void write_zeros(void* packed, const TensorChunk& chunk, Worker worker) {
  const int halves = element_size(chunk.tensor.dtype) / 2;
  u16* zeros = in_global<u16>(packed) + chunk.place * halves;
  const int count = static_cast<int>(chunk.count) * halves;
  const Body body = aligned_body(zeros, sizeof(u16), count);
  walk_body<1>(
      body, worker, [](int) { return Pack<u16>{}; },
      [&](int i, const Pack<u16>& pack) { store_wide(zeros + i, pack); });
  walk_edges(body, count, worker, [&](int i) { zeros[i] = 0; });
}

/// Packs or unpacks.
__global__ void __launch_bounds__(kThreads, 4) move_kernel(const JobArgs args, unsigned blocks) {
  const TensorChunk chunk = args.chunks[blockIdx.x / blocks];
  const Worker worker = worker_among(blocks);
  const auto count = static_cast<int>(chunk.count);
  if (!chunk.tensor.present) return write_zeros(args.packed, chunk, worker);
  const Place home{chunk.tensor, chunk.first};
  const Place packed{{args.packed, kContiguous, chunk.tensor.dtype, true}, chunk.place};
  const bool packs = args.job == Job::pack;
  const math::Faults faults = move_chunk(packs ? packed : home, packs ? home : packed, count,
                                         args.layouts, worker, args.faults != nullptr);
  if (args.faults == nullptr) return;
  add_from_warp(&args.faults[chunk.tag].nans, faults.nans);
  add_from_warp(&args.faults[chunk.tag].infs, faults.infs);
}

/// The copies that training makes: within a type, and between 16 bits and float32.
template <class To, class From>
constexpr bool kIsUsualCopy = sizeof(To) <= 4 && sizeof(From) <= 4 &&
                              (std::is_same_v<To, From> || sizeof(To) != sizeof(From));

template <math::Copy kHow, class To, class From>
__device__ __forceinline__ void copy_body(To* to, const From* from, Body body, Worker worker,
                                          const math::Factor<float>& factor) {
  constexpr bool kReadsTarget = kHow == math::Copy::from_weights;
  struct Held {
    CoveringPack<From> source;
    Words<To> target;
  };
  const auto load = [&](int i) {
    return Held{CoveringPack<From>::load(from + i),
                kReadsTarget ? load_words(to + i) : Words<To>{}};
  };
  walk_body<sizeof(From) == 2 && !kReadsTarget ? 2 : 1>(
      body, worker, load, [&](int i, const Held& held) {
        const auto source = held.source.template get<Pack<From>>();
        const auto before = bit_cast<Pack<To>>(held.target);
        Pack<To> target = before;
        bool changed = !kReadsTarget;
#pragma unroll
        for (int k = 0; k < kPack; ++k) {
          math::copy_at<kHow, float>(target.at + k, source.at + k, factor);
          if constexpr (kReadsTarget)
            changed |= bit_cast<u32>(target.at[k]) != bit_cast<u32>(before.at[k]);
        }
        if (changed) store_wide(to + i, target);
      });
}

__global__ void __launch_bounds__(kThreads, 4) copy_kernel(const JobArgs args, unsigned blocks) {
  const TensorChunk chunk = args.chunks[blockIdx.x / blocks];
  const Operand source = args.sources[chunk.tag];
  const Worker worker = worker_among(blocks);
  const auto count = static_cast<int>(chunk.count);
  const auto factor = math::factor_of<float>(args.factor);
  Body body;
  if (chunk.tensor.strided == kContiguous && source.strided == kContiguous) {
    math::with_copy(args.how, chunk.tensor.dtype, source.dtype,
                    [&]<class How, class To, class From>(How, To, From) {
                      if constexpr (kIsUsualCopy<To, From>) {
                        To* to = in_global<To>(chunk.tensor.data) + chunk.first;
                        const From* from = in_global<From>(source.data) + chunk.place;
                        body = fitted_to(from, aligned_body(to, sizeof(To), count));
                        copy_body<How::value>(to, from, body, worker, factor);
                      }
                    });
  }
  walk_edges(body, count, worker, [&](int i) {
    const i64 to = offset_in(chunk.tensor, args.layouts, chunk.first + i);
    const i64 from = offset_in(source, args.layouts, chunk.place + i);
    math::with_copy(args.how, chunk.tensor.dtype, source.dtype,
                    [&]<class How, class To, class From>(How, To, From) {
                      using Real = math::CopyReal<To, From>;
                      math::copy_at<How::value, Real>(in_global<To>(chunk.tensor.data) + to,
                                                      in_global<From>(source.data) + from,
                                                      math::factor_of<Real>(args.factor));
                    });
  });
}

/// Writes the means of `count` elements of the parts, from `first` on, or with `adds` adds them.
/// The sums go in the order of `math::wide_mean_at`.
template <class T, class Out>
__device__ __forceinline__ void average(const Parts& parts, const T* first, Out* out, int count,
                                        bool adds, Worker worker) {
  using Sum = math::Wider<T>;
  const auto finish = [adds](Out* result, Sum mean) {
    if constexpr (sizeof(Out) == 2) {
      math::store_rounded(result, mean);
    } else {
      *result = adds ? *result + static_cast<Out>(mean) : static_cast<Out>(mean);
    }
  };
  Body body;
  if constexpr (sizeof(T) <= 4) {
    constexpr int kAtOnce = 8 / sizeof(T);
    body = aligned_body(out, sizeof(Out), count);
    body = parts.stride * sizeof(T) % sizeof(uint4) == 0 ? fitted_to(first, body) : trimmed(body);
    const auto load_old = [&](int i) { return adds ? load_words(out + i) : Words<Out>{}; };
    walk_body<1>(body, worker, load_old, [&](int i, const Words<Out>& old) {
      Sum sums[kPack];
      for (Sum& sum : sums) sum = -Sum{};  // Adding to this zero changes nothing, not even a zero.
      const T* part = first + i;
#pragma unroll 1
      for (int left = parts.count; left > 0; left -= kAtOnce) {
        CoveringPack<T> held[kAtOnce] = {};
#pragma unroll
        for (int n = 0; n < kAtOnce; ++n, part += parts.stride) {
          if (n < left) held[n] = CoveringPack<T>::load(part);
        }
#pragma unroll
        for (int n = 0; n < kAtOnce; ++n) {
          if (n >= left) break;
          const auto pack = held[n].template get<Pack<T>>();
#pragma unroll
          for (int k = 0; k < kPack; ++k) sums[k] += math::Lanes<Sum>::load(pack.at + k);
        }
      }
      auto means = bit_cast<Pack<Out>>(old);
#pragma unroll
      for (int k = 0; k < kPack; ++k)
        finish(means.at + k, sums[k] / static_cast<Sum>(parts.divisor));
      store_wide(out + i, means);
    });
  }
  walk_edges(body, count, worker, [&](int i) {
    finish(out + i, math::wide_mean_at<Sum>(first + i, parts.stride, parts.count, parts.divisor));
  });
}

__global__ void __launch_bounds__(kThreads, 3)
    wide_mean_kernel(const JobArgs args, unsigned blocks) {
  const TensorChunk chunk = args.chunks[blockIdx.x / blocks];
  math::with_element(args.parts.dtype, [&]<class T>(T) {
    average(args.parts, static_cast<const T*>(args.parts.data) + chunk.place,
            in_global<math::Kept<T>>(chunk.tensor.data) + chunk.first,
            static_cast<int>(chunk.count), chunk.tag != 0, worker_among(blocks));
  });
}

/// Each part has `parts.stride` elements.
__global__ void __launch_bounds__(kThreads, 3) mean_kernel(const Parts parts, void* out) {
  const i64 first = blockIdx.x * kMeansInBlock;
  const auto count = static_cast<int>(smaller(parts.stride - first, kMeansInBlock));
  math::with_element(parts.dtype, [&]<class T>(T) {
    average(parts, static_cast<const T*>(parts.data) + first, static_cast<T*>(out) + first, count,
            false, worker_among(1));
  });
}

__global__ void __launch_bounds__(kThreads, 4)
    fingerprint_kernel(const JobArgs args, unsigned blocks) {
  const TensorChunk chunk = args.chunks[blockIdx.x / blocks];
  const u32 seed = math::seed_of(chunk.place);  // No chunk's places cross a multiple of 2^32.
  Counter sum = 0;
  math::with_element(chunk.tensor.dtype, [&]<class T>(T) {
    read_chunk(Elements<T>(chunk.tensor, args.layouts, chunk.first), static_cast<int>(chunk.count),
               worker_among(blocks), [&](int i, T element) {
                 sum += math::fingerprint_term(element, static_cast<u32>(chunk.place + i), seed);
               });
  });
  add_from_warp(args.sum, sum);
}

__global__ void __launch_bounds__(kThreads, 2) normal_kernel(const JobArgs args, unsigned blocks) {
  const TensorChunk chunk = args.chunks[blockIdx.x / blocks];
  math::with_element(chunk.tensor.dtype, [&]<class T>(T) {
    const Elements<T> elements(chunk.tensor, args.layouts, chunk.first);
    walk_edges({}, static_cast<int>(chunk.count), worker_among(blocks), [&](int i) {
      const u64 bits = math::random_bits(args.normal.key, chunk.place + i);
      math::store_normal(elements.at(i),
                         math::radius_of(bits) * math::sine_of(bits) * args.normal.sigma);
    });
  });
}

/// The thread blocks to a chunk: enough to fill the GPU several times over, if there are the bytes.
i64 blocks_per_chunk(std::span<const TensorChunk> chunks, int multiprocessors) {
  i64 most_bytes = 1;
  for (const TensorChunk& chunk : chunks) {
    most_bytes = larger(most_bytes, chunk.count * static_cast<i64>(size_of(chunk.tensor.dtype)));
  }
  return smaller(divide_up(i64{multiprocessors} * 16, std::ssize(chunks)),
                 divide_up(most_bytes, kBlockBytes));
}

}  // namespace

void launch_job(const JobArgs& args, std::span<const TensorChunk> chunks, int multiprocessors,
                cudaStream_t stream) {
  const i64 blocks = blocks_per_chunk(chunks, multiprocessors);
  launch(args.job == Job::wide_mean     ? wide_mean_kernel
         : args.job == Job::normal      ? normal_kernel
         : args.job == Job::copy        ? copy_kernel
         : args.job == Job::fingerprint ? fingerprint_kernel
                                        : move_kernel,
         std::ssize(chunks) * blocks, stream, args, static_cast<unsigned>(blocks));
}

void launch_mean(const void* parts, int ranks, i64 count, DType dtype, void* out,
                 cudaStream_t stream) {
  launch(mean_kernel, divide_up(count, kMeansInBlock), stream,
         Parts{parts, dtype, ranks, count, ranks}, out);
}

}  // namespace halfstep::cuda
