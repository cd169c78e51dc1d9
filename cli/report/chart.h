// SVG charts, and their axes, which map values to positions and have round ticks.
#pragma once

#include <string>
#include <vector>

#include "run.h"
#include "timeline.h"

namespace halfstep::cli::report {

class Axis {
 public:
  struct Tick {
    double value;
    std::string label;
  };

  /// An axis from the first step to the last.
  static Axis of_steps(const Envelope& steps, int ticks);
  /// Linear and logarithmic axes reach a little beyond the values.
  static Axis linear(double low, double high);
  /// A logarithmic axis needs positive values. `base` is 2 or 10.
  static Axis logarithmic(double low, double high, int base);

  /// The position of a value on the axis, from 0 to 1.
  [[nodiscard]] double share(double value) const;

  std::vector<Tick> ticks;

 private:
  double low_ = 0;
  double high_ = 1;
  bool logarithmic_ = false;
};

/// The part of a picture that holds the data.
struct Frame {
  [[nodiscard]] double x(double share) const { return left + share * (right - left); }
  [[nodiscard]] double y(double share) const { return bottom - share * (bottom - top); }

  double left;
  double top;
  double right;
  double bottom;
};

/// A coordinate, formatted for SVG.
std::string px(double value);
/// In this function and those below, `inside` is markup.
std::string svg(double width, double height, const std::string& inside);
std::string label(double x, double y, const char* style, const std::string& inside);
std::string box(const Frame& frame, const std::string& attributes, const std::string& tip);
/// The ticks of `steps`, under the frame.
std::string step_labels(const Axis& steps, const Frame& frame);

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
