// The update pass: one thread block for each chunk, whatever its dtypes.
#include <type_traits>

#include "backend/cuda/device.cuh"
#include "math/update.h"

namespace halfstep::cuda {
namespace {

// Four blocks to a multiprocessor leave each thread 64 registers.
constexpr int kBlocksPerMultiprocessor = 4;

/// Worked out by one thread for its whole block.
union SharedCoefficients {
  math::Coefficients<float> single;
  math::Coefficients<double> wide;
};

template <class Weight, class Gradient>
__device__ __forceinline__ void update_packs(const math::Coefficients<float>& c,
                                             const math::Operands<Weight, Gradient>& x, int count) {
  using Master = math::Master<Weight>;
#pragma unroll 1
  for (int i = static_cast<int>(threadIdx.x) * kPack; i < count; i += kThreads * kPack) {
    const Pack<Gradient> gradient = load_pack(x.gradient + i);
    Pack<float> m = load_wide(x.exp_avg + i);
    Pack<float> v = load_wide(x.exp_avg_sq + i);
    Pack<Weight> weight{};
    Pack<typename Master::Extra> extra{};
    const auto load_master = [&] {
      weight = load_pack(x.weight + i);
      if constexpr (Master::kHasExtra) extra = load_wide(x.extra + i);
    };
    // All loads go out together, unless a float32 gradient needs the registers first.
    if (sizeof(Gradient) == 2) load_master();

    const math::Operands<Weight, Gradient> held{gradient.at, weight.at, extra.at, m.at, v.at};
#pragma unroll
    for (int k = 0; k < kPack; ++k) math::update_moments_at<float>(c, held, k);
    store_wide(x.exp_avg + i, m);
    store_wide(x.exp_avg_sq + i, v);
    if (sizeof(Gradient) != 2) load_master();
#pragma unroll
    for (int k = 0; k < kPack; ++k)
      math::move_at(c, held, k, math::direction_at<float>(c, held, k));
    store_pack(x.weight + i, weight);
    if constexpr (Master::kHasExtra) store_wide(x.extra + i, extra);
  }
}

template <bool kPlain, class Weight, class Gradient, class Real>
__device__ __forceinline__ void update_chunk(const StepArgs& args, const Chunk& chunk,
                                             const math::Coefficients<Real>& c) {
  using Master = math::Master<Weight>;
  const Segment& segment = args.segments[chunk.segment];
  const Operand& gradient = args.gradients[chunk.segment];
  const auto operands_at = [&](i64 i) {
    const i64 first = chunk.first + i;
    return math::Operands<Weight, Gradient>{
        Elements<Gradient, kPlain>(gradient, args.walks, segment.begin).at(first),
        Elements<Weight, kPlain>(segment.weight, args.walks, segment.begin).at(first),
        Master::kHasExtra ? in_global<typename Master::Extra>(segment.extra) + first : nullptr,
        in_global<Real>(segment.exp_avg) + first, in_global<Real>(segment.exp_avg_sq) + first};
  };

  const int packed = kPlain ? chunk.count - chunk.count % kPack : 0;
#pragma unroll 1
  for (int i = packed + static_cast<int>(threadIdx.x); i < chunk.count; i += kThreads) {
    // Read again each time, the tables and coefficients need no registers in between.
    asm volatile("" ::: "memory");
    math::update_at<Real>(c, operands_at(i), 0);
  }
  // Last, so that nothing else is kept in registers meanwhile.
  if constexpr (kPlain) update_packs(c, operands_at(0), packed);
}

template <bool kPlain>
__device__ __forceinline__ void count_faults(const StepArgs& args, const Chunk& chunk) {
  const Segment& segment = args.segments[chunk.segment];
  const Operand& gradient = args.gradients[chunk.segment];
  const double limit = args.groups[segment.group].limit;
  math::Faults found{};
  with_type<kPlain>(gradient.dtype, [&]<class T>(T) {
    const Elements<T, kPlain> elements(gradient, args.walks, segment.begin + chunk.first);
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

template <bool kPlain>
__global__ void __launch_bounds__(kThreads, kBlocksPerMultiprocessor)
    update_kernel(const StepArgs args) {
  __shared__ SharedCoefficients shared;
  const math::Verdict verdict = args.decision->verdict;
  const Chunk chunk = args.chunks[blockIdx.x];
  const Segment& segment = args.segments[chunk.segment];
  const Operand& gradient = args.gradients[chunk.segment];
  if (!gradient.present || kPlain != (is_plain(gradient) && is_plain(segment.weight))) return;
  // The gradients may be gone by the time the host reads the report, so they are counted now.
  if (verdict == math::Verdict::non_finite) return count_faults<kPlain>(args, chunk);
  if (verdict != math::Verdict::update || !args.state_on_device) return;

  if (threadIdx.x == 0) {
    const Hyperparameters& values = args.resolved[segment.group];
    const double multiplier = args.groups[segment.group].multiplier;
    const auto step = static_cast<i64>(*segment.step);
    if (segment.weight.dtype == DType::float64) {
      shared.wide = math::coefficients<double>(values, multiplier, step);
    } else {
      shared.single = math::coefficients<float>(values, multiplier, step);
    }
  }
  __syncthreads();

  with_type<kPlain>(segment.weight.dtype, [&]<class Weight>(Weight) {
    with_type<kPlain>(gradient.dtype, [&]<class Gradient>(Gradient) {
      if constexpr (std::is_same_v<Weight, double>) {
        update_chunk<kPlain, Weight, Gradient>(args, chunk, shared.wide);
      } else {
        update_chunk<kPlain, Weight, Gradient>(args, chunk, shared.single);
      }
    });
  });
}

}  // namespace

void launch_update(const StepArgs& args, cudaStream_t stream) {
  launch(update_kernel<true>, args.chunk_count, stream, args);
  if (!args.all_plain) launch(update_kernel<false>, args.chunk_count, stream, args);
}

}  // namespace halfstep::cuda
