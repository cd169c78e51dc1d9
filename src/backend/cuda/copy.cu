// Kernels that only move elements: masters out, and weights and gradients to and from staging.
#include "backend/cuda/walk.cuh"

namespace halfstep::cuda {
namespace {

/// A strided weight's layout is number 0.
__global__ void __launch_bounds__(kThreads, 3)
    read_master_kernel(const Segment segment, const __grid_constant__ StridedLayout strided,
                       void* out) {
  const i64 first = i64{blockIdx.x} * kChunk;
  const auto count = static_cast<int>(smaller(kChunk, segment.count - first));
  copy_masters(segment, &strided, first, count, out, first);
}

template <bool kToStaging>
__global__ void __launch_bounds__(kThreads, 4)
    transfer_kernel(const StepArgs args, const Transfer* transfers, char* staging) {
  // Weights go both ways and gradients only out, each with a block of its own.
  constexpr unsigned kTensors = kToStaging ? 2 : 1;
  const Transfer transfer = transfers[blockIdx.x / kTensors];
  const Chunk& chunk = transfer.chunk;
  const Segment& segment = args.segments[chunk.segment];
  const bool is_weight = blockIdx.x % kTensors == 0;
  const Place home{is_weight ? segment.weight : args.gradients[chunk.segment],
                   segment.begin + chunk.first};
  char* slot = staging + (is_weight ? transfer.weight : transfer.gradient);
  const Place staged{{slot, kContiguous, home.tensor.dtype, true}, 0};
  move_chunk(kToStaging ? staged : home, kToStaging ? home : staged, chunk.count, args.layouts,
             worker_among(1), false);
}

}  // namespace

void launch_read_master(const Segment& segment, const StridedLayout& strided, void* out,
                        cudaStream_t stream) {
  Segment alone = segment;
  if (alone.weight.strided != kContiguous) alone.weight.strided = 0;
  launch(read_master_kernel, divide_up(segment.count, kChunk), stream, alone, strided, out);
}

void launch_pack(const StepArgs& args, const Transfer* transfers, i64 count, void* staging,
                 cudaStream_t stream) {
  launch(transfer_kernel<true>, 2 * count, stream, args, transfers, static_cast<char*>(staging));
}

void launch_unpack(const StepArgs& args, const Transfer* transfers, i64 count, void* staging,
                   cudaStream_t stream) {
  launch(transfer_kernel<false>, count, stream, args, transfers, static_cast<char*>(staging));
}

}  // namespace halfstep::cuda
