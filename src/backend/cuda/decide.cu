// The decision, made on the device by one thread block, so that the host need not wait for it.
#include "backend/cuda/device.cuh"
#include "math/rule.h"

namespace halfstep::cuda {
namespace {

__global__ void __launch_bounds__(kThreads) decide_kernel(const StepArgs args) {
  for (i64 g = threadIdx.x; g < args.settings.groups; g += kThreads) {
    args.merged[g] = math::merge_ranks(args.slots, args.settings, g);
  }
  __syncthreads();
  if (threadIdx.x == 0) {
    *args.decision = math::decide(args.settings, args.slots, args.merged, args.resident->control,
                                  args.resident->history, args.groups);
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
