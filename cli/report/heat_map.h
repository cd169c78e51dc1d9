// A statistic of the tensors by layer and step, as SVG.
#pragma once

#include "run.h"

namespace halfstep::cli::report {

/// `statistic` is an index into kStatistics. The result is empty if the log has no value of it.
std::string heat_map(const Run& run, std::size_t statistic, double width);

}  // namespace halfstep::cli::report
