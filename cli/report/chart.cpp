#include "chart.h"

#include "core/text.h"
#include "summary.h"
#include "words.h"

namespace halfstep::cli::report {
namespace {

Axis axis_for(const Envelope& all, const ChartOptions& options) {
  if (all.count == 0) return {};
  return all.low > 0 && all.high / all.low >= options.log_from
             ? Axis::logarithmic(all.low, all.high, options.log_base)
             : Axis::linear(all.low, all.high);
}

struct Plot {
  [[nodiscard]] double x(double step) const { return frame.x(steps.share(step)); }
  [[nodiscard]] double y(double value) const { return frame.y(values.share(value)); }
  [[nodiscard]] std::string point(double step, double value) const {
    return cat(px(x(step)), ",", px(y(value)), " ");
  }

  Frame frame;
  Axis steps;
  Axis values;
};

std::string grid(const Plot& plot) {
  const Frame& frame = plot.frame;
  const auto rule = [&](double y, const char* style) {
    return cat("<path class='", style, "' d='M", px(frame.left), " ", px(y), "H", px(frame.right),
               "'/>");
  };
  std::string drawn = rule(frame.bottom, "base") + step_labels(plot.steps, frame);
  for (const auto& [value, text] : plot.values.ticks)
    drawn += rule(plot.y(value), "grid") + label(frame.left - 8, plot.y(value) + 4, "end", text);
  return drawn;
}

/// The means as a line, over a band from the minimum to the maximum.
std::string curve(const Plot& plot, const Series& series) {
  std::string means, highs, lows, others;
  const std::int64_t finite = series.whole().count;
  const auto& spans = series.bins.spans();
  for (const auto& span : spans) {
    const Envelope& bin = span.bin;
    if (bin.non_finite > 0)
      others += label(plot.x(span.middle()), plot.frame.bottom + 4, "mid bad", "×");
    if (bin.count == 0) continue;
    means += plot.point(span.middle(), bin.mean);
    highs += plot.point(span.middle(), bin.high);
    lows.insert(0, plot.point(span.middle(), bin.low));
    if (spans.size() <= 30 || bin.count == finite)
      others += cat("<path class='dot' d='M", plot.point(span.middle(), bin.mean), "h0'/>");
  }
  return cat("<polygon class='band' points='", highs, lows, "'/><polyline class='line' points='",
             means, "'/>", others);
}

/// Invisible strips, each with a tooltip that gives its values.
std::string strips(const Plot& plot, const Series& series) {
  const auto& spans = series.bins.spans();
  const std::size_t each = spans.size() / 60 + 1;
  std::string drawn;
  Frame strip = plot.frame;
  for (std::size_t begin = 0; begin < spans.size(); begin += each) {
    const std::size_t end = std::min(begin + each, spans.size());
    Envelope all;
    for (std::size_t i = begin; i < end; ++i) all.merge(spans[i].bin);
    std::string tip = steps_between(spans[begin].first, spans[end - 1].last);
    if (all.count > 0) tip += ": " + brief(all.mean, 4);
    if (all.low < all.high) tip += cat(" (", brief(all.low, 4), " to ", brief(all.high, 4), ")");
    if (all.non_finite > 0) tip += cat(", ", with_commas(all.non_finite), " not finite");
    strip.right = end == spans.size()
                      ? plot.frame.right
                      : plot.x(static_cast<double>(spans[end - 1].last + spans[end].first) / 2);
    drawn += box(strip, "class='strip'", tip);
    strip.left = strip.right;
  }
  return drawn;
}

}  // namespace

std::string marks(const Run& run, Kind kind, const Axis& steps, const Frame& frame, bool lines) {
  const auto [key, name, sign] = names_of(kind);
  const auto& spans = run[kind].marks.spans();
  std::string drawn;
  for (const auto& span : spans) {
    // A resume that a later one rolled back may lie beyond the run's end.
    if (static_cast<double>(span.first) > run.extent.high) continue;
    const double x = frame.x(steps.share(span.middle()));
    if (lines && spans.size() <= 30)
      drawn += cat("<path d='M", px(x), " ", px(frame.top), "V", px(frame.bottom), "'/>");
    drawn +=
        label(x, frame.top - 4, "mid",
              cat(sign, "<title>", name, ": ", steps_between(span.first, span.last),
                  span.bin.count > 1 ? cat(", ", plural(span.bin.count, "time")) : "", "</title>"));
  }
  return cat("<g class='marks ", key, "'>", drawn, "</g>");
}

std::string chart(const Run& run, const Series& series, const ChartOptions& options) {
  Plot plot{{0, 16, options.width - 16, options.height - 20},
            Axis::of_steps(run.extent, static_cast<int>(options.width / 65)),
            axis_for(series.whole(), options)};
  for (const Axis::Tick& tick : plot.values.ticks)
    plot.frame.left = std::max(plot.frame.left, 6.5 * static_cast<double>(tick.label.size()));
  plot.frame.left += 12;
  std::string drawn = grid(plot);
  for (const Kind kind : options.marked) drawn += marks(run, kind, plot.steps, plot.frame, true);
  drawn += cat("<g color='", options.colour, "'>", curve(plot, series), "</g>");
  return svg(options.width, options.height, drawn + strips(plot, series));
}

}  // namespace halfstep::cli::report
