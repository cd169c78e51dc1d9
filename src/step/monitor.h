// Is handed each finished step, and turns it into a report, log lines, warnings and errors.
// src/monitor implements it.
#pragma once

#include <functional>
#include <memory>
#include <optional>

#include "step/parallel_context.h"

namespace halfstep {

/// What the host knows of a step, beside the back end's record.
struct StepNotes {
  double prepare_seconds = 0;
  double update_seconds = 0;  ///< Beside the back end's.
  int threads = 0;
  std::optional<Failure> failure{};
  std::vector<math::Faults> sent_faults{};  ///< See GradientSync.
  LossScaling::Viewer show_scale{};         ///< Gets the step's control block once that is known.
};

class Monitor {
 public:
  virtual ~Monitor() = default;

  // Each step calls these in order, unless it is being captured.

  /// How much the step should find out about each tensor.
  virtual math::StatsDepth stats_depth(bool scaled) = 0;
  /// Collective, after an update with the weights' stats. `exist` is false if it was refused.
  virtual void collect_stats(bool exist) = 0;
  /// Collective. Announces the step that is due, which on a GPU is an earlier one, and may throw.
  virtual void record(StepNotes notes) = 0;

  /// Reads all steps' records, while the parameters still have the numbers that those knew.
  virtual void fetch_all() = 0;
  /// The parameters have new numbers or parts. With `ranks_changed` it is collective.
  virtual void follow_parameters(bool ranks_changed) = 0;
  /// The run goes on from a loaded state.
  virtual void restart(i64 step) = 0;

  // Optimizer's calls of these names say what they do.

  virtual std::optional<Report> report(const LossScaling::Viewer& show_scale) = 0;
  virtual void open_log() = 0;
  virtual void log(const std::vector<LogValue>& values) = 0;
  virtual void log_replicas(const std::vector<Mismatch>& mismatches) = 0;
  virtual void log_stragglers(const StragglerReport& report) = 0;
  virtual void flush_log() = 0;
};

/// All four must outlive it.
std::unique_ptr<Monitor> make_monitor(const Options& options, const Parameters& parameters,
                                      const ParallelContext& parallel, DeviceContext& device);

}  // namespace halfstep
