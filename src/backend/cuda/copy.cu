// The kernel that copies masters out.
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

}  // namespace

void launch_read_master(const Segment& segment, const StridedLayout& strided, void* out,
                        cudaStream_t stream) {
  Segment alone = segment;
  if (alone.weight.strided != kContiguous) alone.weight.strided = 0;
  launch(read_master_kernel, divide_up(segment.count, kChunk), stream, alone, strided, out);
}

}  // namespace halfstep::cuda
