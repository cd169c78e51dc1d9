// The update pass: one thread block for each chunk, whatever its dtypes.
#include <type_traits>

#include "backend/cuda/device.cuh"
#include "math/formulas.h"
#include "math/update.h"

namespace halfstep::cuda {
namespace {

/// Four blocks to a multiprocessor leave each thread 64 registers. A formula with three moments,
/// or with the weight beside two, needs more.
template <class Rule>
constexpr int kBlocksPerMultiprocessor = Rule::kReadsWeight || Rule::kMoments > 2 ? 2 : 4;

/// Coefficients that one thread computes for its whole block.
template <class Rule>
union SharedCoefficients {
  math::Coefficients<Rule, float> single;
  math::Coefficients<Rule, double> wide;
};

template <class Weight, class Gradient, class Rule>
__device__ __forceinline__ void update_packs(const math::Coefficients<Rule, float>& c,
                                             const Starts& starts, int count) {
  using Master = math::Master<Weight>;
  using Extra = typename Master::Extra;
#pragma unroll 1
  for (int i = static_cast<int>(threadIdx.x) * kPack; i < count; i += kThreads * kPack) {
    reread_tables();
    Words<Gradient> gradient_words;
    Words<Weight> weight_words;
    Pack<float> moments[math::kMostMoments];
    Words<Extra> extra_words{};
    load_together(is_wide_aligned(starts.gradient) && is_wide_aligned(starts.weight),
                  [&]<class Aligned>(Aligned) {
                    gradient_words =
                        load_pack<Aligned::value>(in_global<Gradient>(starts.gradient) + i);
#pragma unroll
                    for (int m = 0; m < Rule::kMoments; ++m)
                      moments[m] = load_wide(in_global<float>(starts.moments[m]) + i);
                    if constexpr (Master::kHasExtra)
                      extra_words = load_words(in_global<Extra>(starts.extra) + i);
                    weight_words = load_pack<Aligned::value>(in_global<Weight>(starts.weight) + i);
                  });
    Pack<Extra> extra = held_packed(extra_words);
    const Pack<Gradient> gradient = held_packed(gradient_words);
    Pack<Weight> weight = held_packed(weight_words);
    const math::Operands<Weight, Gradient> held{
        gradient.at, weight.at, extra.at, {moments[0].at, moments[1].at, moments[2].at}};

    math::ElementUpdate<float> updates[kPack];
#pragma unroll
    for (int k = 0; k < kPack; ++k) updates[k] = math::advance_at<float>(c, held, k);
#pragma unroll
    for (int m = 0; m < Rule::kMoments; ++m)
      store_wide(in_global<float>(starts.moments[m]) + i, moments[m]);
#pragma unroll
    for (int k = 0; k < kPack; ++k) math::move_at(c, held, k, Rule::direction(c.terms, updates[k]));
    reread_tables();
    store_pack(in_global<Weight>(starts.weight) + i, weight);
    if constexpr (Master::kHasExtra) store_wide(in_global<Extra>(starts.extra) + i, extra);
  }
}

template <class Rule, bool kPlain, class Weight, class Gradient>
__device__ __forceinline__ auto operands_at(const StepArgs& args, const Chunk& chunk, i64 i,
                                            const Gradient* gradient) {
  using Master = math::Master<Weight>;
  const Segment& segment = args.segments[chunk.segment];
  const i64 first = chunk.first + i;
  math::Operands<Weight, Gradient> x{
      gradient,
      Elements<Weight, kPlain>(segment.weight, args.layouts, segment.begin).at(first),
      Master::kHasExtra ? in_global<typename Master::Extra>(segment.extra) + first : nullptr,
      {}};
#pragma unroll
  for (int m = 0; m < Rule::kMoments; ++m) {
    x.moments[m] = in_global<typename Master::Real>(segment.moments[m]) + first;
  }
  return x;
}

template <bool kPlain, class Weight, class Rule, class Real>
__device__ __forceinline__ void update_chunk(const StepArgs& args, const Chunk& chunk,
                                             const math::Coefficients<Rule, Real>& c,
                                             const Starts& starts) {
  const Operand& gradient = args.gradients[chunk.segment];
  const auto gradient_at = [&]<class T>(T, i64 i) {
    return Elements<T, kPlain>(gradient, args.layouts, args.segments[chunk.segment].begin)
        .at(chunk.first + i);
  };

  const int packed = kPlain ? chunk.count - chunk.count % kPack : 0;
#pragma unroll 1
  for (int i = packed + static_cast<int>(threadIdx.x); i < chunk.count; i += kThreads) {
    reread_tables();
    Real wide = 0;
    with_type<kPlain>(gradient.dtype,
                      [&](auto type) { wide = math::Lanes<Real>::load(gradient_at(type, i)); });
    math::update_at<Real>(c, operands_at<Rule, kPlain, Weight>(args, chunk, i, &wide), 0);
  }
  // The packed loop comes last, so that nothing else is kept in registers meanwhile.
  if constexpr (kPlain) {
    with_type<kPlain>(gradient.dtype, [&]<class Gradient>(Gradient) {
      if constexpr (math::kIsUsual<Weight, Gradient>)
        update_packs<Weight, Gradient>(c, starts, packed);
    });
  }
}

template <bool kPlain, class Rule>
__global__ void __launch_bounds__(kThreads, kBlocksPerMultiprocessor<Rule>)
    update_kernel(const StepArgs args, const int formula) {
  const math::Verdict verdict = args.decision->verdict;
  const Chunk chunk = args.chunks[blockIdx.x];
  const Segment& segment = args.segments[chunk.segment];
  const Operand& gradient = args.gradients[chunk.segment];
  if (!gradient.present || segment.formula != formula || segment.low_precision) return;
  if (kPlain != is_plain(segment.weight, gradient)) return;
  // The gradients may be gone by the time the host reads the report, so count their faults now.
  if (verdict == math::Verdict::non_finite) return count_faults<kPlain>(args, chunk);
  if (verdict != math::Verdict::update || !args.state_on_device) return;

  if constexpr (math::kIsFused<Rule>) {
    __shared__ SharedCoefficients<Rule> shared;
    __shared__ Starts starts;
    if (threadIdx.x == 0) {
      if (kPlain) starts = starts_of(segment, gradient, chunk.first, sizeof(float));
      const math::Settings& values = args.resolved[segment.group];
      const double multiplier = args.groups[segment.group].multiplier;
      const auto step = static_cast<i64>(*segment.step);
      if (!kPlain && segment.weight.dtype == DType::float64) {
        shared.wide = math::coefficients<Rule, double>(values, multiplier, step);
      } else {
        shared.single = math::coefficients<Rule, float>(values, multiplier, step);
      }
    }
    __syncthreads();

    with_type<kPlain>(segment.weight.dtype, [&]<class Weight>(Weight) {
      if constexpr (std::is_same_v<Weight, double>) {
        update_chunk<kPlain, Weight>(args, chunk, shared.wide, starts);
      } else {
        update_chunk<kPlain, Weight>(args, chunk, shared.single, starts);
      }
    });
  }
}

template <bool kPlain, class Rule>
void launch_if_used(const StepArgs& args, int formula, cudaStream_t stream) {
  if (((kPlain ? args.plain_formulas : args.other_formulas) >> formula & 1U) == 0) return;
  launch(update_kernel<kPlain, Rule>, args.chunk_count, stream, args, formula);
}

}  // namespace

void launch_update(const StepArgs& args, cudaStream_t stream) {
  static_assert(math::Formulas::kCount <= 32);
  math::Formulas::for_each([&]<class Rule>(Rule, int formula) {
    // Muon's first pass writes bfloat16 with no master, or float64. Neither is plain.
    if constexpr (!Rule::kUpdate.matrices) launch_if_used<true, Rule>(args, formula, stream);
    launch_if_used<false, Rule>(args, formula, stream);
  });
}

}  // namespace halfstep::cuda
