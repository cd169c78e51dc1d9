// The optimizer's internals that a checkpoint needs beyond the public interface.
#pragma once

#include "step/state.h"

namespace halfstep {

class StateView {
 public:
  explicit StateView(Optimizer& optimizer);

  [[nodiscard]] const Entry& entry(std::size_t parameter) const {
    return parameters_.at(parameter);
  }
  [[nodiscard]] std::span<const GroupInfo> groups() const { return parameters_.groups(); }
  [[nodiscard]] const std::vector<Placement>& placements() const { return parallel_.placements(); }
  [[nodiscard]] const std::shared_ptr<Communicator>& ranks() const {
    return parallel_.shared_group();
  }

  /// Waits until nothing else uses the weights or the state. Throws StepError for a stale layout.
  void wait() const {
    parallel_.check_layout();
    parallel_.wait();
    backend_.control();  // Waits for the GPU.
  }

  /// Allocates zeroed missing state, with `moments[i]` moments for parameter `indices[i]`.
  void add_state(Indices indices, Indices moments) const {
    if (!indices.empty()) backend_.release_work();
    allocate_state(parameters_, indices, backend_, Paging::on_write, 0, moments);
    wait();
  }

  /// Collective. Under ZeRO, gives every rank the others' shards of these weights.
  void gather_weights(Indices indices, int threads) const {
    parallel_.sync().sharding().start_gather(parameters_.entries(), indices, {}, threads);
    parallel_.sync().sharding().finish();
  }

 private:
  Parameters& parameters_;
  const ParallelContext& parallel_;
  Backend& backend_;
};

}  // namespace halfstep
