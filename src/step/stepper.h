// Runs the phases of a step. The parts that it joins know little of each other.
#pragma once

#include <functional>
#include <set>

#include "step/factors.h"
#include "step/journal.h"
#include "step/meeting.h"
#include "step/plan.h"
#include "step/team.h"

namespace halfstep {

/// 0 chooses.
int threads_for(int asked);

struct Stepper {
  Stepper(std::vector<Group> groups, Options given);
  ~Stepper();
  Stepper(const Stepper&) = delete;
  Stepper& operator=(const Stepper&) = delete;

  void distribute(const Parallel& parallel, std::vector<Placement> placements);
  void prepare(const StepOptions& step);
  /// With a `failure`, this rank only takes part so that all ranks throw it.
  void step(const StepOptions& step, std::optional<Failure> failure);
  void finish_step(int threads);
  void regroup(std::vector<Group> groups, std::span<const std::optional<std::size_t>> previous);
  /// Collective. Calls `check` locally, and then `use` while the gradients are averaged.
  /// That gets the threads, and the factor that the gradients still lack.
  void with_averages(int threads, const std::function<void()>& check,
                     const std::function<void(int, double)>& use);
  /// Puts a question to the ranks of the data groups.
  void ask(int threads, const std::function<void(Meeting&)>& question);
  /// The caller has set or cleared this gradient.
  void changed(std::size_t parameter);
  /// Null unless ZeRO shards anything of the present parameters.
  [[nodiscard]] zero::Shards* shards() const { return knows_layout ? team.shards() : nullptr; }
  /// Throws StepError if the parameters have changed since `distribute`.
  void check_layout() const;
  /// Throws StepError between a step and its `finish_step`.
  void check_finished() const;
  /// Waits for the work that uses any state, so that it can be freed.
  void release_state();
  /// For weights that are still being gathered.
  void wait() const;
  /// Clears the gradients that ZeRO has taken.
  void drop_sent();
  Journal::Context context();

  Options options;
  Parameters parameters;
  std::unique_ptr<Backend> backend;
  Workbench bench;
  LossScaling scaling;
  Team team;
  bool knows_layout = true;
  GradientEdits edits;
  Plan plan;
  Watch watch;
  RunLog log;
  Journal journal;
  std::set<std::size_t> sent;        ///< Dropped since the caller last asked.
  std::vector<std::size_t> pending;  ///< Left for the caller to update.

 private:
  /// Collective. Leaves each parameter its mean, up to the factor that it returns.
  CommonFactor average(int threads, StandIns& stand_ins, std::optional<Failure>& failure);
  [[nodiscard]] Work work(const StepOptions& step, int threads, bool failed) const;
  math::Depth survey_depth(const StepOptions& step);

  double prepare_seconds_ = 0;
  // As of the last `distribute`.
  std::string outline_;
  std::set<std::string> broadcast_;  // The names of the weights that a data group has made equal.
  std::size_t groups_ = 0;
  int lag_ = 0;  // The largest of any rank's back end. A rank without parameters has the CPU's.
};

Stepper& stepper_of(Optimizer& optimizer);

struct Optimizer::Parts : Stepper {
  using Stepper::Stepper;
};

}  // namespace halfstep
