// Moves the averages toward the masters: one thread block for each chunk.
#include "backend/cuda/walk.cuh"

namespace halfstep::cuda {
namespace {

__global__ void __launch_bounds__(kThreads, 2) average_kernel(const StepArgs args) {
  const Chunk chunk = args.chunks[blockIdx.x];
  const Segment& segment = args.segments[chunk.segment];
  const double wide_rate = args.resident->control.ema_rate;
  if (wide_rate == 0 || !is_averaged(segment, args.gradients[chunk.segment])) return;

  const Worker worker = worker_among(1);
  math::with_master(
      segment.weight.dtype, segment.whole_master, [&]<class Weight, class M>(Weight, M) {
        using Real = typename M::Real;
        const Masters<Weight, M> masters(segment, args.layouts, chunk.first);
        Real* averages = in_global<Real>(segment.average) + chunk.first;
        const auto rate = static_cast<Real>(wide_rate);
        Body body;
        if constexpr (sizeof(Weight) <= 4) {
          struct Held {
            typename Masters<Weight, M>::Held now;
            Pack<Real> averages;
          };
          body = masters.body(averages, chunk.count);
          walk_body<1>(
              body, worker, [&](int i) { return Held{masters.load(i), load_wide(averages + i)}; },
              [&](int i, const Held& held) {
                Pack<Real> next = masters.of(held.now);
#pragma unroll
                for (int k = 0; k < kPack; ++k)
                  next.at[k] = math::next_average(held.averages.at[k], next.at[k], rate);
                store_wide(averages + i, next);
              });
        }
        walk_edges(body, chunk.count, worker, [&](int i) {
          averages[i] = math::next_average(averages[i], masters.at(i), rate);
        });
      });
}

}  // namespace

void launch_average(const StepArgs& args, cudaStream_t stream) {
  launch(average_kernel, args.chunk_count, stream, args);
}

}  // namespace halfstep::cuda
