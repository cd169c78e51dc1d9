// The update pass for low-precision state. A thread takes eight elements, so four make a group.
#include "backend/cuda/device.cuh"
#include "math/formulas.h"
#include "math/update.h"

namespace halfstep::cuda {
namespace {

constexpr int kThreadsPerGroup = math::kGroup / kPack;

/// A thread's elements. At a tensor's end there are fewer than kPack, or none.
struct ThreadChunk {
  i64 first;
  int count;
};

/// Loads a thread's elements, padded with zeros.
template <class T>
__device__ __forceinline__ Pack<T> fetch(const Elements<T>& from, const ThreadChunk& share) {
  Pack<T> pack{};
  if (share.count == kPack && from.strided == nullptr) {
    if constexpr (sizeof(T) > 1) {
      return load_pack(from.at(share.first));
    } else {
      const u64 bytes = *reinterpret_cast<const u64*>(from.at(share.first));
      __builtin_memcpy(pack.at, &bytes, sizeof bytes);
      return pack;
    }
  }
  // Shifting, since an index that is not a constant would put the pack in memory.
#pragma unroll 1
  for (int i = 0; i < kPack; ++i) {
#pragma unroll
    for (int k = 1; k < kPack; ++k) pack.at[k - 1] = pack.at[k];
    pack.at[kPack - 1] = i < share.count ? *from.at(share.first + i) : T{};
  }
  return pack;
}

template <class T>
__device__ __forceinline__ void put(const Elements<T>& to, const ThreadChunk& share, Pack<T> pack) {
  if (share.count == kPack && to.strided == nullptr) {
    if constexpr (sizeof(T) > 1) {
      store_pack(to.at(share.first), pack);
    } else {
      u64 bytes = 0;
      __builtin_memcpy(&bytes, pack.at, sizeof bytes);
      *reinterpret_cast<u64*>(to.at(share.first)) = bytes;
    }
    return;
  }
#pragma unroll 1
  for (int i = 0; i < share.count; ++i) {
    *to.at(share.first + i) = pack.at[0];
#pragma unroll
    for (int k = 1; k < kPack; ++k) pack.at[k - 1] = pack.at[k];
  }
}

template <class T>
__device__ __forceinline__ Elements<T> state_of(void* data) {
  return Elements<T>({.data = data}, nullptr, 0);
}

template <class T>
__device__ __forceinline__ Pack<float> widened(const Pack<T>& pack) {
  Pack<float> wide;
#pragma unroll
  for (int k = 0; k < kPack; ++k) wide.at[k] = math::Lanes<float>::load(pack.at + k);
  return wide;
}

/// `first` is the noise of the thread's first element. Factors multiply as indexes add.
__device__ __forceinline__ u32 noise_at(u32 first, int k) {
  return math::noise_in_group(first, math::noise_factor(k));
}

template <bool kSquare>
__device__ __forceinline__ Pack<float> load_moment(const Segment& segment, int m,
                                                   const ThreadChunk& share) {
  if (segment.format == Moments::fp32) return fetch(state_of<float>(segment.moments[m]), share);
  if (segment.format == Moments::bf16) {
    return widened(fetch(state_of<math::BFloat>(segment.moments[m]), share));
  }
  const Pack<u8> codes = fetch(state_of<u8>(segment.moments[m]), share);
  // As on the CPU, the padding of a last group has that group's scale.
  const i64 group = share.first / math::kGroup;
  const u32 scale =
      group * math::kGroup < segment.count ? in_global<u16>(segment.scales[m])[group] : 0;
  Pack<float> moment;
#pragma unroll
  for (int k = 0; k < kPack; ++k) {
    moment.at[k] = math::value_of_code<kSquare>(codes.at[k], static_cast<u16>(scale));
  }
  return moment;
}

/// The whole warp must call this.
template <bool kSquare>
__device__ __forceinline__ void store_moment(const Segment& segment, int m,
                                             const ThreadChunk& share, const Pack<float>& moment,
                                             u32 noise) {
  if (segment.format == Moments::fp32) {
    Pack<float> kept;
#pragma unroll
    for (int k = 0; k < kPack; ++k) kept.at[k] = math::flushed<true, float>(moment.at[k]);
    return put(state_of<float>(segment.moments[m]), share, kept);
  }
  if (segment.format == Moments::bf16) {
    Pack<u16> halves;
#pragma unroll
    for (int k = 0; k < kPack; ++k) {
      halves.at[k] = static_cast<u16>(
          math::flushed_bfloat(math::round_moment(moment.at[k], noise_at(noise, k)) >> 16));
    }
    return put(state_of<u16>(segment.moments[m]), share, halves);
  }
  u32 rounded[kPack];
  u32 largest = 0;
#pragma unroll
  for (int k = 0; k < kPack; ++k) {
    rounded[k] = math::round_code(moment.at[k], noise_at(noise, k)) >> 16;
    largest = larger(largest, math::Code<kSquare>::magnitude(rounded[k]));
  }
  for (int distance = 1; distance < kThreadsPerGroup; distance *= 2) {
    largest = larger(largest, __shfl_xor_sync(kWholeWarp, largest, distance));
  }
  const u32 floor = math::Code<kSquare>::floor_for(largest);
  Pack<u8> codes;
#pragma unroll
  for (int k = 0; k < kPack; ++k) {
    codes.at[k] = static_cast<u8>(math::Code<kSquare>::encode(rounded[k], math::zero_for(floor)));
  }
  put(state_of<u8>(segment.moments[m]), share, codes);
  // After the shuffle, the group's other threads are done with the old scale.
  if (share.count > 0 && share.first % math::kGroup == 0) {
    in_global<u16>(segment.scales[m])[share.first / math::kGroup] = static_cast<u16>(floor);
  }
}

__device__ __forceinline__ Pack<float> load_masters(const StepArgs& args, const Segment& segment,
                                                    const ThreadChunk& share) {
  Pack<float> masters;
  with_type<true>(segment.weight.dtype, [&]<class Weight>(Weight) {
    using Master = math::Master<Weight>;
    const auto weights =
        fetch(Elements<Weight>(segment.weight, args.layouts, segment.begin), share);
    masters = widened(weights);
    if constexpr (Master::kHasExtra) {
      if (segment.extra == nullptr) return;
      const auto extra = fetch(state_of<typename Master::Extra>(segment.extra), share);
#pragma unroll
      for (int k = 0; k < kPack; ++k)
        masters.at[k] = Master::template load<float>(weights.at + k, extra.at + k);
    }
  });
  return masters;
}

__device__ __forceinline__ void store_masters(const StepArgs& args, const Segment& segment,
                                              const ThreadChunk& share, const Pack<float>& masters,
                                              u32 noise) {
  with_type<true>(segment.weight.dtype, [&]<class Weight>(Weight) {
    using Master = math::Master<Weight>;
    Pack<Weight> weights;
    Pack<typename Master::Extra> extra;
#pragma unroll
    for (int k = 0; k < kPack; ++k) {
      Master::store(weights.at + k, extra.at + k, masters.at[k]);
      if constexpr (std::is_same_v<Weight, math::BFloat>) {
        const u32 bits = math::round_weight(masters.at[k], noise_at(noise, k));
        if (segment.extra == nullptr) weights.at[k].bits = static_cast<u16>(bits >> 16);
      }
    }
    put(Elements<Weight>(segment.weight, args.layouts, segment.begin), share, weights);
    if constexpr (Master::kHasExtra) {
      if (segment.extra != nullptr)
        put(state_of<typename Master::Extra>(segment.extra), share, extra);
    }
  });
}

template <class Rule>
__global__ void __launch_bounds__(kThreads, 2)
    low_precision_kernel(const StepArgs args, const int formula) {
  const math::Verdict verdict = args.decision->verdict;
  const Chunk chunk = args.chunks[blockIdx.x];
  const Segment& segment = args.segments[chunk.segment];
  const Operand& gradient = args.gradients[chunk.segment];
  if (!gradient.present || segment.formula != formula || !segment.low_precision) return;
  if (verdict == math::Verdict::non_finite) return count_faults<false>(args, chunk);
  if (verdict != math::Verdict::update || !args.state_on_device) return;

  const auto step = static_cast<i64>(*segment.step);
  __shared__ math::Coefficients<Rule, float> c;
  if (threadIdx.x == 0) {
    c = math::coefficients<Rule, float>(args.resolved[segment.group],
                                        args.groups[segment.group].multiplier, step);
  }
  __syncthreads();

  const u32 factor = math::noise_factor(static_cast<int>(threadIdx.x) % kThreadsPerGroup * kPack);
#pragma unroll 1
  for (int round = 0; round < chunk.count; round += kThreads * kPack) {
    const int i = round + static_cast<int>(threadIdx.x) * kPack;
    const ThreadChunk share{chunk.first + i, larger(smaller(chunk.count - i, kPack), 0)};
    const u32 counter =
        math::counter_of(segment.key, step, (segment.begin + share.first) / math::kGroup);
    const u32 noise = math::noise_in_group(math::noise_of(counter), factor);
    Pack<float> gradients;
    math::with_element(gradient.dtype, [&]<class T>(T) {
      gradients = widened(fetch(Elements<T>(gradient, args.layouts, segment.begin), share));
    });
    Pack<float> masters = load_masters(args, segment, share);
    Pack<float> packs[math::kMostMoments] = {};
    math::for_each_moment<Rule>(
        [&]<class M>(M) { packs[M::kIndex] = load_moment<M::kSquare>(segment, M::kIndex, share); });
#pragma unroll
    for (int k = 0; k < kPack; ++k) {
      float moments[math::kMostMoments] = {};
      math::for_each_moment<Rule>([&]<class M>(M) { moments[M::kIndex] = packs[M::kIndex].at[k]; });
      const auto update = math::advance<false>(c, gradients.at[k], masters.at[k], moments);
      masters.at[k] = math::apply(masters.at[k], Rule::direction(c.terms, update), c.terms.decay,
                                  c.terms.step_size);
      math::for_each_moment<Rule>([&]<class M>(M) { packs[M::kIndex].at[k] = moments[M::kIndex]; });
    }
    store_masters(args, segment, share, masters, noise);
    math::for_each_moment<Rule>([&]<class M>(M) {
      store_moment<M::kSquare>(segment, M::kIndex, share, packs[M::kIndex], noise);
    });
  }
}

template <class Rule>
void launch_low_precision(const StepArgs& args, int formula, cudaStream_t stream) {
  if constexpr (math::kCanBeLowPrecision<Rule>) {
    if ((args.low_precision_formulas >> formula & 1U) == 0) return;
    launch(low_precision_kernel<Rule>, args.chunk_count, stream, args, formula);
  }
}

}  // namespace

void launch_low_precision_update(const StepArgs& args, cudaStream_t stream) {
  math::Formulas::for_each(
      [&]<class Rule>(Rule, int formula) { launch_low_precision<Rule>(args, formula, stream); });
}

}  // namespace halfstep::cuda
