// Kernels that only move elements: masters out, and weights and gradients to and from staging.
#include "backend/cuda/device.cuh"
#include "math/master.h"

namespace halfstep::cuda {
namespace {

__global__ void __launch_bounds__(kThreads)
    read_master_kernel(const Segment segment, const StridedLayout strided, void* out) {
  const i64 first = i64{blockIdx.x} * kChunk;
  const i64 end = smaller(first + kChunk, segment.count);
  math::with_master(
      segment.weight.dtype, segment.whole_master, [&]<class Weight, class M>(Weight, M) {
        const auto* weight = static_cast<const Weight*>(segment.weight.data);
        for (i64 i = first + threadIdx.x; i < end; i += kThreads) {
          const i64 index = segment.begin + i;
          const i64 offset =
              segment.weight.strided == kContiguous ? index : offset_of(strided, index);
          static_cast<typename M::Real*>(out)[i] =
              math::master_at<M>(weight + offset, segment.extra, i);
        }
      });
}

template <bool kToStaging>
__device__ __forceinline__ void move_chunk(const StepArgs& args, const Chunk& chunk,
                                           const Operand& operand, void* staging) {
  math::with_element(operand.dtype, [&]<class T>(T) {
    const Elements<T> elements(operand, args.layouts,
                               args.segments[chunk.segment].begin + chunk.first);
    T* staged = in_global<T>(staging);
    const int packed = elements.strided == nullptr ? chunk.count - chunk.count % kPack : 0;
    for (int i = static_cast<int>(threadIdx.x) * kPack; i < packed; i += kThreads * kPack) {
      T* home = elements.data + elements.first + i;
      if (kToStaging) store_wide(staged + i, load_pack(home));
      if (!kToStaging) store_pack(home, load_wide(staged + i));
    }
    for (int i = packed + static_cast<int>(threadIdx.x); i < chunk.count; i += kThreads) {
      if (kToStaging) staged[i] = *elements.at(i);
      if (!kToStaging) *elements.at(i) = staged[i];
    }
  });
}

template <bool kToStaging>
__global__ void __launch_bounds__(kThreads, 2)
    transfer_kernel(const StepArgs args, const Transfer* transfers, char* staging) {
  const auto [chunk, weight, gradient] = transfers[blockIdx.x];
  move_chunk<kToStaging>(args, chunk, args.segments[chunk.segment].weight, staging + weight);
  if (kToStaging) move_chunk<true>(args, chunk, args.gradients[chunk.segment], staging + gradient);
}

}  // namespace

void launch_read_master(const Segment& segment, const StridedLayout& strided, void* out,
                        cudaStream_t stream) {
  launch(read_master_kernel, divide_up(segment.count, kChunk), stream, segment, strided, out);
}

void launch_pack(const StepArgs& args, const Transfer* transfers, i64 count, void* staging,
                 cudaStream_t stream) {
  launch(transfer_kernel<true>, count, stream, args, transfers, static_cast<char*>(staging));
}

void launch_unpack(const StepArgs& args, const Transfer* transfers, i64 count, void* staging,
                   cudaStream_t stream) {
  launch(transfer_kernel<false>, count, stream, args, transfers, static_cast<char*>(staging));
}

}  // namespace halfstep::cuda
