// The ranks that take a step together, and what they agreed on at set-up.
#pragma once

#include <memory>
#include <optional>

#include "comm/alone.h"
#include "layout/layout.h"
#include "step/averaging.h"
#include "step/loss_scaling.h"
#include "zero/shards.h"

namespace halfstep {

class Team {
 public:
  /// This rank alone, owning all that it holds.
  Team() = default;
  /// Collective. Throws ArgumentError on all ranks if they do not agree.
  Team(const Parallel& parallel, std::vector<Placement> placements, const Parameters& parameters,
       const Options& options, LossScaling& scaling, void* stream);

  [[nodiscard]] Communicator& group() const { return *group_; }
  [[nodiscard]] const std::shared_ptr<Communicator>& shared_group() const { return group_; }
  /// With their names. Empty without a set-up.
  [[nodiscard]] const std::vector<Placement>& placements() const { return placements_; }
  /// A parameter's name in the unsplit model.
  [[nodiscard]] const std::string& name_of(const Parameters& parameters, std::size_t i) const {
    return i < placements_.size() && layout_ ? placements_[i].name : parameters.at(i).name;
  }
  [[nodiscard]] bool alone() const { return group_->size() == 1; }
  /// Null without a set-up.
  [[nodiscard]] const Layout* layout() const { return layout_ ? &*layout_ : nullptr; }
  /// Null unless ZeRO shards anything.
  [[nodiscard]] zero::Shards* shards() const { return shards_.get(); }
  /// Tells the parameters what this rank counts in the norm, and of what it keeps the state.
  void assign(Parameters& parameters) const;
  /// The data groups, whether ZeRO or the averager serves them.
  [[nodiscard]] std::vector<const Pool*> pools() const;
  [[nodiscard]] Averager& averager() { return averager_; }
  [[nodiscard]] const Averager& averager() const { return averager_; }

  /// Collective, until it has seen gradients that are finite and not all zero. Throws StepError on
  /// all ranks if supposed replicas have different gradients.
  void vet_replicas(const Parameters& parameters, Workbench& bench, int threads, double factor,
                    bool failed);

 private:
  void shard(const Zero& zero, const Parameters& parameters, const Options& options, void* stream);
  [[nodiscard]] std::optional<Range> shard_of(std::size_t parameter) const;

  std::shared_ptr<Communicator> group_ = std::make_shared<Alone>();
  std::vector<Placement> placements_;
  std::optional<Layout> layout_;
  Averager averager_;
  std::unique_ptr<zero::Shards> shards_;
  std::vector<std::size_t> guessed_;  // The parameters whose instance is a guess.
  bool vetted_ = false;
};

}  // namespace halfstep
