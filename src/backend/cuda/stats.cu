// The tensor stats kernels. Few steps run them.
#include "backend/cuda/walk.cuh"

namespace halfstep::cuda {
namespace {

/// The whole warp must call this.
__device__ __forceinline__ void add_real_from_warp(double* total, double part) {
  for (int distance = kWarp / 2; distance > 0; distance /= 2) {
    part += __shfl_xor_sync(kWholeWarp, part, distance);
  }
  if (threadIdx.x % kWarp == 0 && part != 0) atomicAdd(total, part);
}

__global__ void __launch_bounds__(kThreads, 2) stats_gradients_kernel(const StepArgs args) {
  if (!math::wants_stats(args.stats, args.decision->verdict)) return;
  for (i64 c = blockIdx.x; c < args.chunk_count; c += gridDim.x) {
    const Chunk chunk = args.chunks[c];
    const Operand gradient = args.gradients[chunk.segment];
    if (!gradient.present) continue;
    math::TensorStats found{};
    math::with_element(gradient.dtype, [&]<class T>(T) {
      const Elements<T> elements(gradient, args.layouts,
                                 args.segments[chunk.segment].begin + chunk.first);
      read_chunk(elements, chunk.count, worker_among(1), [&](int, T element) {
        math::gradient_stats(found, math::Lanes<double>::load(&element));
      });
    });
    math::TensorStats& total = args.tensor_stats[chunk.segment];
    add_real_from_warp(&total.elements, found.elements);
    add_real_from_warp(&total.zeros, found.zeros);
    add_real_from_warp(&total.faint, found.faint);
    add_real_from_warp(&total.gradient_squares, found.gradient_squares);
  }
}

__global__ void __launch_bounds__(kThreads, 2)
    stats_weights_kernel(const StepArgs args, char* copies, const i64 slot_bytes,
                         const bool after) {
  const Chunk chunk = args.chunks[blockIdx.x];
  if (args.decision->verdict != math::Verdict::update) return;
  if (!args.gradients[chunk.segment].present) return;
  const Segment& segment = args.segments[chunk.segment];
  if (segment.deferred) return;
  char* slot = copies + blockIdx.x * slot_bytes;
  if (!after) return copy_masters(segment, args.layouts, chunk.first, chunk.count, slot, 0);

  const Worker worker = worker_among(1);
  math::TensorStats found{};
  math::with_master(
      segment.weight.dtype, segment.whole_master, [&]<class Weight, class M>(Weight, M) {
        using Real = typename M::Real;
        const Masters<Weight, M> masters(segment, args.layouts, chunk.first);
        const Real* copy = in_global<Real>(slot);
        Body body;
        if constexpr (sizeof(Weight) <= 4) {
          struct Held {
            typename Masters<Weight, M>::Held now;
            Pack<Real> before;
          };
          body = masters.body(copy, chunk.count);
          walk_body<1>(
              body, worker, [&](int i) { return Held{masters.load(i), load_wide(copy + i)}; },
              [&](int, const Held& held) {
                const Pack<Real> now = masters.of(held.now);
#pragma unroll
                for (int k = 0; k < kPack; ++k)
                  math::stats_weight(found, held.before.at[k], now.at[k]);
              });
        }
        walk_edges(body, chunk.count, worker,
                   [&](int i) { math::stats_weight(found, copy[i], masters.at(i)); });
      });
  add_real_from_warp(&args.tensor_stats[chunk.segment].weight_squares, found.weight_squares);
  add_real_from_warp(&args.tensor_stats[chunk.segment].update_squares, found.update_squares);
}

}  // namespace

void launch_stats(const StepArgs& args, int multiprocessors, cudaStream_t stream) {
  // With the spike guard every step launches this, so use only as many blocks as can run at once.
  launch(stats_gradients_kernel, smaller(args.chunk_count, i64{multiprocessors} * 8), stream, args);
}

void launch_weight_stats(const StepArgs& args, void* copies, i64 slot_bytes, bool after,
                         cudaStream_t stream) {
  launch(stats_weights_kernel, args.chunk_count, stream, args, static_cast<char*>(copies),
         slot_bytes, after);
}

}  // namespace halfstep::cuda
