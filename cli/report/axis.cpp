#include "../terminal.h"
#include "chart.h"
#include "core/text.h"
#include "words.h"

namespace halfstep::cli::report {
namespace {

/// Differences of values within this bound do not overflow.
constexpr double kLargestDrawn = 1e300;

/// A tick spacing: 1, 2 or 5 times a power of ten, and no less than `least`.
double round_stride(double least) {
  const double power = std::pow(10, std::floor(std::log10(least)));
  for (const double factor : {1, 2, 5}) {
    if (factor * power >= least) return factor * power;
  }
  return 10 * power;
}

std::vector<double> multiples(double stride, double low, double high) {
  std::vector<double> all;
  const auto last = static_cast<std::int64_t>(std::floor(high / stride));
  for (auto i = static_cast<std::int64_t>(std::ceil(low / stride)); i <= last; ++i)
    all.push_back(static_cast<double>(i) * stride);
  return all;
}

}  // namespace

Axis Axis::of_steps(const Envelope& steps, int ticks) {
  Axis axis;
  const double margin = steps.low == steps.high ? 0.5 : 0;
  axis.low_ = steps.low - margin;
  axis.high_ = steps.high + margin;
  if (axis.low_ >= 0 && axis.low_ < axis.high_ / 50) axis.low_ = 0;
  const double stride = round_stride(std::max((axis.high_ - axis.low_) / ticks, 1.0));
  for (const double step : multiples(stride, axis.low_, axis.high_)) {
    axis.ticks.push_back({step, stride < 1000 || step == 0 ? with_commas(std::llround(step))
                                : step < 1e6               ? brief(step / 1e3, 9) + "k"
                                                           : brief(step / 1e6, 9) + "M"});
  }
  return axis;
}

Axis Axis::linear(double low, double high) {
  low = std::clamp(low, -kLargestDrawn, kLargestDrawn);
  high = std::clamp(high, -kLargestDrawn, kLargestDrawn);
  const double size = std::max(std::abs(low), std::abs(high));
  const double margin = size < 1 / kLargestDrawn   ? 1
                        : high - low < size * 1e-5 ? size / 10
                                                   : (high - low) / 16;
  Axis axis;
  axis.low_ = low >= 0 ? std::max(low - margin, 0.0) : low - margin;
  axis.high_ = high + margin;
  const double stride = round_stride((axis.high_ - axis.low_) / 6);
  for (const double value : multiples(stride, axis.low_, axis.high_))
    axis.ticks.push_back({value, brief(value, 7)});
  return axis;
}

Axis Axis::logarithmic(double low, double high, int base) {
  Axis axis;
  axis.logarithmic_ = true;
  const double margin = std::max((std::log2(high) - std::log2(low)) / 16, 0.1);
  axis.low_ = std::log2(low) - margin;
  axis.high_ = std::log2(high) + margin;
  const double first = axis.low_ / std::log2(base);
  const double last = axis.high_ / std::log2(base);
  const double stride = std::ceil((last - first) / 6);
  const std::vector<double> factors = base == 2 || last - first > 3.2 ? std::vector{1.0}
                                      : last - first > 2              ? std::vector{1.0, 3.0}
                                                                      : std::vector{1.0, 2.0, 5.0};
  for (const double exponent : multiples(stride, first - 1, last)) {
    for (const double factor : factors) {
      const double value = factor * std::pow(base, exponent);
      if (std::log2(value) >= axis.low_ && std::log2(value) <= axis.high_)
        axis.ticks.push_back({value, brief(value)});
    }
  }
  return axis;
}

double Axis::share(double value) const {
  const double place = logarithmic_ ? std::log2(value) : value;
  return place > low_ ? std::min((place - low_) / (high_ - low_), 1.0) : 0;
}

std::string px(double value) { return brief(std::round(value * 10) / 10, 6); }

std::string svg(double width, double height, const std::string& inside) {
  return cat("<svg viewBox='0 0 ", px(width), " ", px(height), "'>", inside, "</svg>");
}

std::string label(double x, double y, const char* style, const std::string& inside) {
  return cat("<text x='", px(x), "' y='", px(y), "' class='", style, "'>", inside, "</text>");
}

std::string box(const Frame& frame, const std::string& attributes, const std::string& tip) {
  return cat("<rect x='", px(frame.left), "' y='", px(frame.top), "' width='",
             px(frame.right - frame.left), "' height='", px(frame.bottom - frame.top), "' ",
             attributes, tip.empty() ? "/>" : cat("><title>", tip, "</title></rect>"));
}

std::string step_labels(const Axis& steps, const Frame& frame) {
  std::string labels;
  for (const auto& [step, text] : steps.ticks)
    labels += label(frame.x(steps.share(step)), frame.bottom + 16, "mid", text);
  return labels;
}

}  // namespace halfstep::cli::report
