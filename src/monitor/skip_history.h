// Follows a run's reports, so that the error that ends it can say how it came to that.
#pragma once

#include <halfstep/report.h>

#include <optional>
#include <string>
#include <vector>

#include "math/decision.h"

namespace halfstep::monitor {

/// What is known only at the end.
struct Ending {
  math::Control control;
  int ranks = 1;
  bool some_finite = false;  ///< Among the gradients of the last rank with a fault.
  /// The weights with a NaN or inf. Only `name`, `rank` and whether `nans` is set count.
  std::optional<std::vector<NonFinite>> bad_weights{};
};

class SkipHistory {
 public:
  /// Every step's, in order.
  void follow(const Report& report);
  /// `report` is the last one followed.
  [[nodiscard]] std::string tell(const Report& report, const Ending& ending) const;

 private:
  [[nodiscard]] std::string likely_cause(const Report& report, const Ending& ending) const;

  std::optional<Report> first_;  // Of the present run of non-finite steps.
  i64 finite_step_ = 0;          // The last one.
  double finite_norm_ = 0;
  double usual_norm_ = 0;  // A slow mean of the norms' logarithms, as a norm.
};

}  // namespace halfstep::monitor
