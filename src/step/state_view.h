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
    if (moments.empty()) allocate_state(parameters_, indices, backend_, Paging::on_write, 0);
    if (!moments.empty()) allocate_with_spares(parameters_, indices, backend_, moments);
    wait();
  }

  /// Gives the state of the parameters `with` an average, if the optimizer keeps any, and has that
  /// of those `without` start again at the next step.
  void choose_averages(Indices with, Indices without) const {
    if (!averages_) return;
    backend_.release_work();
    for (const std::size_t index : without) {
      if (auto state = parameters_.at(index).state; state && state->average) {
        state->average.reset();
        parameters_.set_state(index, std::move(state));
      }
    }
    start_averages(parameters_, with, backend_, 0);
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
  bool averages_;
};

}  // namespace halfstep
