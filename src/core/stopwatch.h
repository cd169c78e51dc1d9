#pragma once

#include <chrono>
#include <utility>

namespace halfstep {

class Stopwatch {
 public:
  /// Seconds since the last lap, or since construction.
  double lap() {
    const auto start = std::exchange(last_, Clock::now());
    return std::chrono::duration<double>(last_ - start).count();
  }

 private:
  using Clock = std::chrono::steady_clock;
  Clock::time_point last_ = Clock::now();
};

}  // namespace halfstep
