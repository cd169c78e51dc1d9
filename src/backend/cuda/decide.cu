// The decision, made on the device by one thread block, so that the host need not wait for it.
#include "backend/cuda/device.cuh"
#include "math/rule.h"

namespace halfstep::cuda {
namespace {

/// The summary of the headers that this warp's threads take. The whole warp must call this.
__device__ __forceinline__ math::HeaderSummary summarise_in_warp(const StepArgs& args) {
  const i32 ranks = args.settings.ranks;
  const auto thread = static_cast<i32>(threadIdx.x);
  auto summary = math::summary_of(args.slots, args.settings, smaller(thread, ranks - 1));
  for (i32 rank = thread + kThreads; rank < ranks; rank += kThreads) {
    summary = math::joined(summary, math::summary_of(args.slots, args.settings, rank));
  }
  struct Bits {
    Counter words[sizeof summary / sizeof(Counter)];
  };
  const i32 lanes = smaller(ranks - thread / kWarp * kWarp, kWarp);
  for (int distance = 1; distance < lanes; distance *= 2) {
    auto other = bit_cast<Bits>(summary);
    for (Counter& word : other.words) word = __shfl_xor_sync(kWholeWarp, word, distance);
    summary = math::joined(summary, bit_cast<math::HeaderSummary>(other));
  }
  return summary;
}

/// `math::merge` for the usual norms, whose totals are integers and so merge in any order.
__device__ __forceinline__ void merge_atomically(math::Merged& into, const math::Totals from) {
#pragma unroll
  for (int i = 0; i < math::kLimbs; ++i) {
    if (from.sum.limbs[i] != 0) atomicAdd(as_counter(into.totals.sum.limbs + i), from.sum.limbs[i]);
  }
  atomicMax(as_counter(&into.totals.largest), from.largest);
  atomicMax(as_counter(&into.totals.largest_seen), from.largest_seen);
}

/// Fills `args.merged`, which must be zero. The whole block must call this.
__device__ __forceinline__ void merge_totals(const StepArgs& args, double factor) {
  const math::StepSettings& settings = args.settings;
  const i32 groups = settings.groups;
  // The other norms' totals are rounded as they merge, so those keep the CPU's order.
  const bool ordered = math::kind_of_norm(settings.norm_type) == math::NormKind::other;
  const i64 jobs = ordered ? groups : i64{groups} * settings.ranks;
  for (i64 job = threadIdx.x; job < jobs; job += kThreads) {
    const i64 g = job % groups;
    if (ordered) {
      args.merged[g] = math::merge_ranks(args.slots, settings, factor, g);
    } else {
      merge_atomically(args.merged[g],
                       math::weighted_totals(args.slots, settings, factor, job / groups, g));
    }
  }
  __syncthreads();
  if (!ordered) {
    for (i64 g = threadIdx.x; g < groups; g += kThreads) {
      merge_atomically(args.merged[groups], args.merged[g].totals);
    }
  } else if (threadIdx.x == 0) {
    args.merged[groups] = math::merge_groups(settings, args.merged);
  }
  __syncthreads();
}

/// The stages of `math::decide`, with the ranks and groups dealt among the threads.
__global__ void __launch_bounds__(kThreads, 1) decide_kernel(const StepArgs args) {
  __shared__ math::HeaderSummary of_warps[kWarps];
  __shared__ bool past_limit;
  const math::StepSettings& settings = args.settings;
  math::HeaderSummary headers = summarise_in_warp(args);
  if (threadIdx.x % kWarp == 0) of_warps[threadIdx.x / kWarp] = headers;
  if (threadIdx.x == 0) past_limit = false;
  for (i64 g = threadIdx.x; g <= settings.groups; g += kThreads) args.merged[g] = {};
  __syncthreads();
  for (const math::HeaderSummary& other : of_warps) headers = math::joined(headers, other);
  merge_totals(args, headers.factor);

  math::Findings found{};
  if (static_cast<i32>(threadIdx.x) < larger(settings.groups, 1)) {
    found = math::findings_of(settings, args.slots, headers, args.merged[settings.groups],
                              args.resident->control);
  }
  for (i64 g = threadIdx.x; g < settings.groups && found.refusal == math::Refusal::none;
       g += kThreads) {
    const math::GroupDecision group = math::decide_group(settings, found, args.merged[g]);
    args.groups[g] = group;
    if (math::is_past_limit(args.merged[g], group)) past_limit = true;
  }
  __syncthreads();
  if (threadIdx.x == 0) {
    *args.decision =
        math::conclude(settings, found, past_limit, args.resident->control, args.resident->history);
  }
  __syncthreads();

  const math::Verdict verdict = args.decision->verdict;
  if (verdict == math::Verdict::refused) return;
  for (i64 g = threadIdx.x; g < args.settings.groups; g += kThreads) {
    args.resolved[g] = with_lr_from(args.given[g], args.lr_sources[g]);
  }
  for (i64 s = threadIdx.x; s < args.segment_count; s += kThreads) {
    args.faults[s] = {};
    if (math::wants_stats(args.stats, verdict)) args.tensor_stats[s] = {};
    if (verdict == math::Verdict::update && args.state_on_device && args.gradients[s].present) {
      math::count_step(*args.segments[s].step);
    }
  }
}

__global__ void write_kernel(math::Settings* to, const math::Settings value) {
  if (threadIdx.x == 0) *to = value;
}

}  // namespace

void launch_decide(const StepArgs& args, cudaStream_t stream) {
  launch(decide_kernel, 1, stream, args);
}

void launch_write(math::Settings* to, const math::Settings& value, cudaStream_t stream) {
  launch(write_kernel, 1, stream, to, value);
}

}  // namespace halfstep::cuda
