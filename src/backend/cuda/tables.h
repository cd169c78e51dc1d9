// The device memory that steps work from, for one arrangement of segments.
#pragma once

#include <vector>

#include "backend/backend.h"
#include "backend/cuda/kernels.h"
#include "backend/cuda/queue.h"

namespace halfstep::cuda {

/// Where the parts of a step's input and result lie in their buffers, on host and device alike.
struct Packing {
  Packing() = default;
  explicit Packing(const Work& work);

  /// Copies the hyperparameters, the learning rates' sources and the gradients to `input`.
  void write_input(const Work& work, void* input) const;
  void point_at_input(StepArgs& args, void* input) const;
  void point_at_result(StepArgs& args, void* result) const;
  /// Fills all of `record` but the timings.
  void read_result(void* result, math::StatsDepth stats, StepRecord& record) const;

  std::size_t groups = 0;
  std::size_t segments = 0;
  std::size_t lr_sources_at = 0, gradients_at = 0, input_bytes = 0;
  std::size_t groups_at = 0, resolved_at = 0, faults_at = 0, tensor_stats_at = 0, result_bytes = 0;
};

struct Tables {
  /// Uploads the tables, and waits for the upload.
  Tables(const Work& work, Queue& queue);

  [[nodiscard]] bool suits(const Work& work) const;

  u64 revision;
  i32 ranks;
  Packing packing;
  std::vector<Chunk> chunks;
  std::shared_ptr<void> memory;
  std::size_t bytes = 0;
  StepArgs args{};  ///< With pointers and counts set. The caller fills in the rest of its copy.
  void* input = nullptr;
};

}  // namespace halfstep::cuda
