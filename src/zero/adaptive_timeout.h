// The timeout for backward's waits. Another rank may be inside a collective of the model's, which
// this rank reaches only by going on, so no wait may be endless.
#pragma once

#include <algorithm>
#include <chrono>
#include <utility>

#include "zero/async_collective.h"

namespace halfstep::zero {

class AdaptiveTimeout {
 public:
  /// Whether the collective has completed. After a timeout, only polls until one completes.
  bool wait_for(const AsyncCollective& collective) {
    const bool arrived = collective.wait_for(lagging_ ? Time{0} : limit_);
    if (!arrived && !lagging_) {
      limit_ = std::max(limit_ / 2, kLeast);
      ran_out_ = true;
    }
    lagging_ = !arrived;
    return arrived;
  }

  /// Doubles the timeout after a step in which no wait timed out.
  void end_step() {
    if (!std::exchange(ran_out_, false)) limit_ = std::min(limit_ * 2, kMost);
    lagging_ = false;
  }

 private:
  using Time = std::chrono::milliseconds;
  static constexpr Time kLeast{1};
  static constexpr Time kMost{1000};

  Time limit_ = kMost;
  bool lagging_ = false;
  bool ran_out_ = false;
};

}  // namespace halfstep::zero
