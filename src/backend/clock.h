// Timestamps on a device's own timeline.
#pragma once

#include <cstddef>

namespace halfstep {

/// The caller numbers the slots from 0 up, and uses them again.
class DeviceClock {
 public:
  virtual ~DeviceClock() = default;

  /// Notes when the work now on `stream` ends, and never waits. False if the stream is being
  /// captured, so that there is no such moment.
  virtual bool mark(std::size_t slot, void* stream) = 0;
  /// Waits until both marks have been reached.
  virtual double seconds_between(std::size_t earlier, std::size_t later) = 0;
};

}  // namespace halfstep
