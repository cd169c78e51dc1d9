// Tracks a run's reports, so that NonFiniteError can explain what led up to it.
#pragma once

#include <halfstep/report.h>

#include <optional>
#include <string>
#include <vector>

#include "math/decision.h"

namespace halfstep::monitor {

/// Facts that are known only once the run gives up.
struct Ending {
  math::Control control;
  int ranks = 1;
  bool some_finite = false;  ///< The last rank with a fault also has finite gradients.
  /// The weights with a NaN or inf. Only `name`, `rank` and whether `nans` is set count.
  std::optional<std::vector<NonFinite>> bad_weights{};
};

class SkipHistory {
 public:
  /// Call with every step's report, in order.
  void follow(const Report& report);
  /// The error message. `report` is the last one passed to `follow`.
  [[nodiscard]] std::string tell(const Report& report, const Ending& ending) const;

 private:
  [[nodiscard]] std::string likely_cause(const Report& report, const Ending& ending) const;

  std::optional<Report> first_;  // The first of the current streak of non-finite steps.
  i64 finite_step_ = 0;          // The last finite step.
  double finite_norm_ = 0;
  double usual_norm_ = 0;  // A slow geometric moving average of the norms.
};

}  // namespace halfstep::monitor
