// The ranks that take a step together, and what they agreed on at set-up.
#pragma once

#include <memory>
#include <optional>
#include <set>

#include "comm/collectives.h"
#include "layout/layout.h"
#include "step/gradient_sync.h"
#include "step/loss_scaling.h"

namespace halfstep {

class ParallelContext {
 public:
  /// A single rank that owns all its parameters.
  ParallelContext() = default;
  /// Collective. Throws ArgumentError on all ranks if they do not agree.
  ParallelContext(const Parallel& parallel, std::vector<Placement> placements,
                  const Parameters& parameters, const Options& options, LossScaling& scaling,
                  DeviceContext& device);

  /// Collective. Broadcasts each data-parallel group's rank 0 weights, unless `earlier` did.
  void broadcast_weights(const Parallel& parallel, const ParallelContext& earlier, Entries entries,
                         DeviceContext& device);
  /// Sets each parameter's shard and whether this rank counts it in the norm. Does nothing if the
  /// parameters have changed since the ranks compared them.
  void assign(Parameters& parameters);
  [[nodiscard]] bool knows_layout() const { return knows_layout_; }
  /// Throws StepError unless `knows_layout`.
  void check_layout() const;

  [[nodiscard]] Communicator& group() const { return *group_; }
  [[nodiscard]] const std::shared_ptr<Communicator>& shared_group() const { return group_; }
  [[nodiscard]] bool alone() const { return group_->size() == 1; }
  /// How many steps late all ranks learn of a decision: the largest lag of their back ends. It is 0
  /// where gradients are averaged, since the host waits for those within the step anyway.
  [[nodiscard]] int lag(const Backend& own) const { return lag_.value_or(own.lag()); }
  /// How many parameter groups the ranks compared.
  [[nodiscard]] std::size_t groups() const { return groups_; }
  /// Whether any of those has the rule Muon.
  [[nodiscard]] bool has_matrices() const { return has_matrices_; }
  /// Each parameter's placement, with its name filled in. Empty before `distribute`.
  [[nodiscard]] const std::vector<Placement>& placements() const { return placements_; }
  /// A parameter's name in the unsplit model.
  [[nodiscard]] const std::string& name_of(const Parameters& parameters, std::size_t i) const {
    return i < placements_.size() ? placements_[i].name : parameters.at(i).name;
  }
  /// The layout over all ranks. Null before `distribute`.
  [[nodiscard]] const Layout* layout() const { return layout_ ? &*layout_ : nullptr; }

  /// The gradient sync, or a local one while the layout is stale and its indices are outdated.
  [[nodiscard]] GradientSync& sync() const { return knows_layout_ ? *sync_ : *local_; }
  /// The gradient sync from the last set-up, which may still have messages in flight.
  [[nodiscard]] GradientSync& last_sync() const { return *sync_; }
  /// Waits for the weights that are being gathered.
  void wait() const { sync_->sharding().wait(std::nullopt); }

  /// Collective. Gives every rank all ranks' totals.
  void combine(const Slots& slots, DeviceContext& device) const;

 private:
  std::shared_ptr<Communicator> group_ = std::make_shared<Alone>();
  std::vector<Placement> placements_;
  std::optional<Layout> layout_;
  std::unique_ptr<GradientSync> local_ = std::make_unique<GradientSync>();
  std::unique_ptr<GradientSync> sync_ = std::make_unique<GradientSync>();
  std::set<std::string> broadcast_;  // The names of the weights already broadcast.
  std::string outline_;
  std::size_t groups_ = 0;
  bool has_matrices_ = false;
  std::optional<int> lag_;
  bool knows_layout_ = true;
};

}  // namespace halfstep
