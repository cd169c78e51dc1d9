// The kernels behind DeviceOps: their arguments, and the functions that queue them.
#pragma once

#include <cuda_runtime.h>

#include "backend/device_ops.h"

namespace halfstep::cuda {

enum class Job { pack, unpack, fingerprint, wide_mean, copy, normal };

/// All pointers are to device memory.
struct JobArgs {
  Job job;
  void* packed = nullptr;
  double factor = 0;
  math::Faults* faults = nullptr;
  Parts parts{};
  math::Copy how = math::Copy::scaled;
  math::Normal normal{};
  const Operand* sources = nullptr;
  const TensorChunk* chunks = nullptr;
  const StridedLayout* layouts = nullptr;
  u64* sum = nullptr;
};

/// `chunks` is the host's copy of `args.chunks`.
void launch_job(const JobArgs& args, std::span<const TensorChunk> chunks, int multiprocessors,
                cudaStream_t stream);

/// See `DeviceOps::mean`.
void launch_mean(const void* parts, int ranks, i64 count, DType dtype, void* out,
                 cudaStream_t stream);

}  // namespace halfstep::cuda
