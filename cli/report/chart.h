// SVG charts: one value over the steps, and a statistic of the tensors by layer and step.
#pragma once

#include "axis.h"
#include "run.h"

namespace halfstep::cli::report {

struct ChartOptions {
  double width = 340;
  double height = 140;
  const char* colour = "#8ea2c6";
  double log_from = 1e4;  ///< The ratio of the extremes from which the axis is logarithmic.
  int log_base = 10;
  std::vector<Kind> marked{};
};

std::string chart(const Run& run, const Series& series, const ChartOptions& options);
/// A marker above the frame for each event of the kind, and with `lines` a line through it.
std::string marks(const Run& run, Kind kind, const Axis& steps, const Frame& frame, bool lines);

/// `statistic` is an index into kStatistics. The result is empty if the log has no value of it.
std::string heat_map(const Run& run, std::size_t statistic, double width);

}  // namespace halfstep::cli::report
