// Turns each finished step into a report, log lines, warnings and errors. See src/monitor.
#pragma once

#include <memory>
#include <optional>

#include "step/parallel_context.h"

namespace halfstep {

/// What the host knows of a step, beside the back end's record.
struct StepNotes {
  double prepare_seconds = 0;
  double update_seconds = 0;  ///< Added to the back end's update time.
  int threads = 0;
  std::optional<Failure> failure{};
  std::vector<math::Faults> sent_faults{};  ///< See GradientSync.
  LossScaling::Viewer show_scale{};         ///< Gets the step's control block once that is known.
};

class Monitor {
 public:
  virtual ~Monitor() = default;

  // Each step calls these in order, unless it is being captured.

  /// Which tensor stats the step should compute.
  virtual math::StatsDepth stats_depth(bool scaled) = 0;
  /// Collective, after an update that took weight stats. `exist` is false if the step was refused.
  virtual void collect_stats(bool exist) = 0;
  /// Collective. Announces the step that is due, which on a GPU is an earlier one, and may throw.
  virtual void record(StepNotes notes) = 0;

  /// Fetches all pending steps' records. Call it before the parameters' indices change.
  virtual void fetch_all() = 0;
  /// Call after parameter indices or shards change. Collective if `ranks_changed`.
  virtual void follow_parameters(bool ranks_changed) = 0;
  /// Resumes from a loaded state at `step`.
  virtual void restart(i64 step) = 0;

  // See the Optimizer methods of the same names.

  virtual std::optional<Report> report(const LossScaling::Viewer& show_scale) = 0;
  virtual void open_log() = 0;
  virtual void log(const std::vector<LogValue>& values) = 0;
  virtual void log_replicas(const std::vector<Mismatch>& mismatches) = 0;
  virtual void log_stragglers(const StragglerReport& report) = 0;
  virtual void flush_log() = 0;
};

/// All four arguments must outlive the monitor.
std::unique_ptr<Monitor> make_monitor(const Options& options, const Parameters& parameters,
                                      const ParallelContext& parallel, DeviceContext& device);

}  // namespace halfstep
