// The optimizer's internals that a checkpoint needs beyond the public interface.
#pragma once

#include "backend/cpu/cpu_backend.h"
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
    device_.wait();
    device_.backend().control();  // Waits for the GPU's steps.
    if (device_.offload() == nullptr || device_.device().type == DeviceType::cpu) return;
    device_.ops().join();  // Its control block may be on the host.
    device_.ops().finish();
  }

  /// Memory for a copy of the state: in its file, if it has one.
  [[nodiscard]] std::shared_ptr<void> allocate_copy(std::size_t bytes) const {
    Backend& backend = device_.state_backend();
    return backend.page_bytes() != 0 ? backend.allocate(bytes, Paging::on_write, 0)
                                     : cpu::allocate_host(bytes, Paging::on_write, 0);
  }

  /// Allocates zeroed missing state, with `moments[i]` moments for parameter `indices[i]`.
  void add_state(Indices indices, Indices moments) const {
    Backend& backend = device_.state_backend();
    if (!indices.empty()) backend.release_work();
    if (moments.empty()) allocate_state(parameters_, indices, backend, Paging::on_write, 0);
    if (!moments.empty()) allocate_with_spares(parameters_, indices, backend, moments);
    wait();
  }

  /// Gives the state of the parameters `with` an average, if the optimizer keeps any, and has that
  /// of those `without` start again at the next step.
  void choose_averages(Indices with, Indices without) const {
    if (!averages_) return;
    device_.state_backend().release_work();
    for (const std::size_t index : without) {
      if (auto state = parameters_.at(index).state; state && state->average) {
        state->average.reset();
        parameters_.set_state(index, std::move(state));
      }
    }
    start_averages(parameters_, with, device_.state_backend(), 0);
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
  DeviceContext& device_;
  bool averages_;
};

}  // namespace halfstep
