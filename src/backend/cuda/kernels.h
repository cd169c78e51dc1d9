// The kernels' arguments, and the functions that queue them.
#pragma once

#include <cuda_runtime.h>

#include "backend/work.h"

namespace halfstep::cuda {

/// The data that stays on the device for the optimizer's whole life.
struct Resident {
  math::Control control{};
  u64 epoch = 0;          ///< Changes with the tables, to disarm graphs captured with the old ones.
  u64 stale_replays = 0;  ///< The number of replays of disarmed graphs.
  math::NormHistory history{};
};

/// Whether a tensor is of the usual kind, whose kernels need few registers and so run many
/// threads. Strides and float64 have kernels of their own, launched only if there are any.
HALFSTEP_INLINE bool is_plain(const Operand& operand) {
  return operand.strided == kContiguous && operand.dtype != DType::float64;
}

/// Whether the update can use a plain kernel. Those exist only for the usual pairs of types.
HALFSTEP_INLINE bool is_plain(const Operand& weight, const Operand& gradient) {
  return is_plain(weight) && is_plain(gradient) &&
         (gradient.dtype == weight.dtype || gradient.dtype == DType::float32);
}

/// A step's kernel arguments. All pointers are to device memory.
struct StepArgs {
  math::StepSettings settings;
  math::RankHeader header;
  bool all_plain;      ///< Whether all present gradients are plain.
  u32 plain_formulas;  ///< A bit for each formula that has plain tensors to update.
  u32 other_formulas;
  u32 low_precision_formulas;
  u32 eight_bit_formulas;  ///< A bit for each formula that has segments with 8-bit moments.
  u32 wider_formulas;      ///< The same for the other low-precision segments.
  bool state_on_device;
  math::StatsDepth stats;
  u64 epoch;
  Resident* resident;

  i64 segment_count;
  i64 chunk_count;
  const Segment* segments;
  const Chunk* chunks;
  const StridedLayout* layouts;

  const math::Settings* given;
  const Operand* lr_sources;
  const Operand* gradients;

  void* slots;
  math::Merged* merged;  ///< One for each group, then one for all groups.

  math::Decision* decision;
  math::GroupDecision* groups;
  math::Settings* resolved;  ///< With the learning rates read from their sources.
  math::Faults* faults;
  math::TensorStats* tensor_stats;
};

/// Adds to this rank's slot, which must be zero. One launch, or two for an unusual norm.
void launch_measure(const StepArgs& args, int multiprocessors, cudaStream_t stream);
void launch_decide(const StepArgs& args, cudaStream_t stream);
void launch_update(const StepArgs& args, cudaStream_t stream);
void launch_low_precision_update(const StepArgs& args, cudaStream_t stream);
void launch_average(const StepArgs& args, cudaStream_t stream);

/// Computes the gradients' tensor stats. Does nothing unless `math::wants_stats`.
void launch_stats(const StepArgs& args, int multiprocessors, cudaStream_t stream);
/// Call before and after an update. The first call copies each chunk's masters to its slot of
/// `copies`; the one with `after` computes the stats of the masters and their change.
void launch_weight_stats(const StepArgs& args, void* copies, i64 slot_bytes, bool after,
                         cudaStream_t stream);

/// Sets one value, with no host memory that would have to outlive the call.
void launch_write(math::Settings* to, const math::Settings& value, cudaStream_t stream);

/// `strided` is used only if the segment's weight is not contiguous.
void launch_read_master(const Segment& segment, const StridedLayout& strided, void* out,
                        cudaStream_t stream);

}  // namespace halfstep::cuda
