// Follows steps from launch to report. A GPU's results arrive late. They are announced a fixed
// number of steps later, whenever they were read, so that all ranks raise on the same step.
#pragma once

#include <optional>
#include <vector>

#include "backend/backend.h"
#include "comm/collectives.h"
#include "step/loss_scaling.h"
#include "step/parameters.h"

namespace halfstep {

class Journal {
 public:
  struct Context {
    Backend& backend;
    const Parameters& parameters;
    LossScaling& scaling;
    const Options& options;
    Communicator& group;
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
  };

  /// Notes the step that was just launched, and announces the one that is due.
  void add_step(const Context& context, Notes notes);
  /// Waits for all steps, while the parameters still have the numbers that those knew them by.
  void fetch_all(const Context& context);
  std::optional<Report> latest(const Context& context);

 private:
  struct Step {
    Report report;
    math::Decision decision{};
    Notes notes;
    std::vector<NonFinite> in_shards;  // Whoever sent them.
    u64 scale_writes = 0;
    bool fetched = false;
    bool excused = false;  // Its trouble was raised already, by a step before it.
  };

  void fetch(const Context& context, std::size_t index);
  void take(const Context& context, const StepRecord& record, Step& step);
  void announce_oldest(const Context& context);

  std::vector<Step> unannounced_;  // Oldest first.
  std::optional<Report> latest_;
};

}  // namespace halfstep
