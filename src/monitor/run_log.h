// The run log: which rank writes it, and what goes into it when.
#pragma once

#include <functional>
#include <memory>
#include <optional>

#include "monitor/log_file.h"
#include "monitor/stats_gather.h"
#include "step/parallel_context.h"

namespace halfstep {

class RunLog {
 public:
  /// Makes lines once their step's decision is known.
  using Lines = std::function<std::string(const math::Decision& decision)>;

  RunLog(const Options& options, const Parameters& parameters);

  /// Collective. The lowest rank with a path writes, and says how often tensors are logged.
  void join(const ParallelContext& parallel);
  /// Opens the file on the rank that writes. Throws ArgumentError.
  void open();
  [[nodiscard]] bool writes() const { return !path_.empty(); }

  /// Counts calls of `step`, refused ones too, since all ranks make those alike.
  void count_call() { ++calls_; }
  [[nodiscard]] bool tensors_due() const {
    return every_ > 0 && (calls_ == 1 || calls_ % every_ == 0);
  }
  /// Collective, after the update of a step with `tensors_due`. `tensor_stats` may be null.
  Lines collect_tensors(const ParallelContext& parallel, const void* tensor_stats,
                        DeviceContext& device);
  /// The line of the caller's values, if one is due. GPU values are read in stream order, and
  /// awaited when the line is made. Throws ArgumentError for a value that cannot be logged.
  Lines collect_values(const std::vector<LogValue>& values, DeviceContext& device) const;

  /// The number of the last step written, or of the state last loaded.
  [[nodiscard]] i64 step() const { return step_; }
  /// Resumes from a loaded state at `step`.
  void restart(i64 step);
  void write_step(const Report& report);
  /// A full disk must not end the run, so a failure is only a warning.
  void write(std::string_view lines);

 private:
  const Options& options_;
  const Parameters& parameters_;
  std::string path_;  // Empty on ranks that do not write.
  i64 every_;
  int ranks_ = 1;
  std::optional<monitor::LogFile> file_;
  std::shared_ptr<StatsGather> gather_;  // Null with a single rank.
  i64 calls_ = 0;
  i64 step_ = 0;
  std::string early_;  // Lines held until the first step, as a load may yet change the start.
  bool stepped_ = false;
  bool started_ = false;
  bool failing_ = false;
};

}  // namespace halfstep
