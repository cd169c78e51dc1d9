// How long backward waits for other ranks. One of them may be inside a collective of the model's,
// which this rank reaches only by going on, so no wait may be endless.
#pragma once

#include <algorithm>
#include <chrono>
#include <utility>

#include "zero/async_collective.h"

namespace halfstep::zero {

class Patience {
 public:
  /// Whether the parcel has arrived. After a wait in vain, it only looks until one has.
  bool wait_for(const AsyncCollective& collective) {
    const bool arrived = collective.wait_for(lagging_ ? Time{0} : limit_);
    if (!arrived && !lagging_) {
      limit_ = std::max(limit_ / 2, kLeast);
      ran_out_ = true;
    }
    lagging_ = !arrived;
    return arrived;
  }

  /// A model that makes every wait run out soon loses next to no time by it.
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
