// Follows steps from launch to report. A GPU's results arrive late. They are announced a fixed
// number of steps later, whenever they were read, so that all ranks raise on the same step.
#pragma once

#include <deque>
#include <optional>
#include <vector>

#include "backend/backend.h"
#include "comm/collectives.h"
#include "health/story.h"
#include "step/loss_scaling.h"
#include "step/run_log.h"
#include "step/watch.h"

namespace halfstep {

class Journal {
 public:
  struct Context {
    Backend& backend;
    const Parameters& parameters;
    LossScaling& scaling;
    const Options& options;
    const Team& team;
    Watch& watch;
    RunLog& log;
    Workbench& bench;
    int lag;  ///< The same on all ranks, and at least the back end's.
  };

  /// What the host knows of a step, beside the back end's record.
  struct Notes {
    double prepare_seconds = 0;
    double update_seconds = 0;  ///< Beside the back end's.
    int threads = 0;
    std::optional<Failure> failure{};
    /// Under ZeRO, the faults in what this rank sent of each gradient.
    std::vector<math::Faults> sent{};
    std::vector<RunLog::Lines> lines{};  ///< For the log, after the step's own.
  };

  /// Notes the step that was just launched, and announces the one that is due.
  void add_step(const Context& context, Notes notes);
  /// Waits for all steps, while the parameters still have the numbers that those knew them by.
  void fetch_all(const Context& context);
  std::optional<Report> latest(const Context& context);

  /// They follow the last step into the log.
  void add_lines(const Context& context, RunLog::Lines lines);
  void add_mismatches(const Context& context, const std::vector<Mismatch>& mismatches);
  /// Waits for all steps and writes them, with the names that this rank knows.
  void flush_log(const Context& context);
  /// The run goes on from a loaded state.
  void restart(const Context& context, i64 step);

 private:
  struct Step {
    Report report;
    math::Decision decision{};
    Notes notes;
    std::vector<NonFinite> in_shards;  // Whoever sent them.
    Watch::Findings findings;
    u64 scale_writes = 0;
    bool fetched = false;
    bool logged = false;
    bool excused = false;  // Its trouble was raised already, by a step before it.
  };

  void fetch(const Context& context, std::size_t index);
  void take(const Context& context, const StepRecord& record, Step& step);
  /// `bound` says that the parameters' views are of the present call.
  void announce_oldest(const Context& context, bool bound);
  static void name_other_ranks(Step& step, Communicator& group);
  void write(const Context& context, Step& step);
  void write_loose(RunLog& log, std::size_t keep);
  /// `group` is the ranks that are here too.
  void tell(const Context& context, Step& step, Communicator& group, bool bound);

  std::vector<Step> unannounced_;                    // Oldest first.
  std::deque<std::pair<RunLog::Lines, i64>> loose_;  // Lines whose step is written already.
  std::optional<Report> latest_;
  health::Story story_;
};

}  // namespace halfstep
