// Gathers all ranks' tensor stats on the rank that writes the log, without waiting for a GPU.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "step/parallel_context.h"

namespace halfstep {

class StatsGather {
 public:
  /// Collective. Only the writer learns the others' names.
  StatsGather(const ParallelContext& parallel, const Parameters& parameters, int writer);

  /// Collective. `tensor_stats` is where the state is, or null in a step that this rank has failed.
  /// The result is empty except on the writer.
  Later collect(Communicator& group, const void* tensor_stats, DeviceContext& device);

  [[nodiscard]] std::span<const std::string> names() const { return names_; }
  /// Sums the collected tensor stats by name.
  [[nodiscard]] std::vector<math::TensorStats> sum(std::string_view collected) const;

 private:
  static constexpr std::size_t kUncounted = ~std::size_t{0};

  int writer_;
  std::vector<std::size_t> send_bytes_;
  std::vector<std::size_t> receive_bytes_;
  std::vector<std::string> names_;
  std::vector<std::size_t> rows_;  // The name index of each TensorStats that arrives.
  std::shared_ptr<void> buffer_;   // The incoming stats, then placeholders for a failed step.
};

}  // namespace halfstep
