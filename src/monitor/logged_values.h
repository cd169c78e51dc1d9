// The caller's own values for the run log.
#pragma once

#include "monitor/run_log.h"

namespace halfstep {

/// Throws ArgumentError for a value that cannot be logged.
void check_values(const std::vector<LogValue>& values, Device device);
/// Their line. A GPU's values are read in its stream's order, and awaited only when it is made.
RunLog::Lines values_line_later(const std::vector<LogValue>& values, DeviceContext& device);

}  // namespace halfstep
