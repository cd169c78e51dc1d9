// The caller's own values for the run log.
#pragma once

#include "monitor/run_log.h"

namespace halfstep {

/// Throws ArgumentError for a value that cannot be logged.
void check_values(const std::vector<LogValue>& values, Device device);
/// The values' log line. GPU values are read in stream order, and awaited when the line is made.
RunLog::Lines values_line_later(const std::vector<LogValue>& values, DeviceContext& device);

}  // namespace halfstep
