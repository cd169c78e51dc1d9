// A statistic of the tensors by layer and step, as SVG.
#include "chart.h"
#include "core/text.h"
#include "words.h"

namespace halfstep::cli::report {
namespace {

constexpr const char* kNonFiniteFill = "fill='#4df0ff'";

/// The colour map: dark blue through red to pale yellow, with rising lightness.
std::string fill_at(double share) {
  constexpr std::array<std::array<double, 3>, 6> kStops{{{24, 22, 64},
                                                         {72, 36, 128},
                                                         {146, 48, 140},
                                                         {222, 78, 108},
                                                         {252, 150, 94},
                                                         {253, 238, 176}}};
  const double place = share * (kStops.size() - 1);
  const std::size_t i = std::min(static_cast<std::size_t>(place), kStops.size() - 2);
  std::uint64_t rgb = 0;
  for (std::size_t c = 0; c < 3; ++c) {
    rgb = rgb << 8 |
          std::lround(std::lerp(kStops[i][c], kStops[i + 1][c], place - static_cast<double>(i)));
  }
  return cat("fill='#", to_hex(rgb).substr(10), "'");
}

/// Neighbouring rows, drawn as one.
struct Band {
  std::string name;
  Layers::Record record;
  std::vector<Peak> cells;
};

std::vector<Band> bands_of(const Layers& layers, std::size_t statistic) {
  const auto& columns = layers.columns.spans();
  const std::size_t each = (layers.rows.size() + kMostRowsShown - 1) / kMostRowsShown;
  std::vector<Band> bands;
  for (std::size_t begin = 0; begin < layers.rows.size(); begin += each) {
    const std::size_t end = std::min(begin + each, layers.rows.size());
    Band band{layers.rows[begin].name, {}, std::vector<Peak>(columns.size())};
    if (end - begin > 1) band.name += cat(" +", end - begin - 1);
    for (std::size_t row = begin; row < end; ++row) {
      const Layers::Record& record = layers.rows[row].records[statistic];
      if (record.value > band.record.value) band.record = record;
      for (std::size_t c = 0; c < columns.size(); ++c) {
        const auto& cells = columns[c].bin.cells;
        if (row < cells.size())
          band.cells[c].value = std::max(band.cells[c].value, cells[row][statistic].value);
      }
    }
    if (!band.record.empty()) bands.push_back(std::move(band));
  }
  return bands;
}

/// The colour scale leaves out outliers, which would make all other cells one colour.
Axis colours_for(const std::vector<Band>& bands, bool shares) {
  std::vector<double> values;
  for (const Band& band : bands) {
    for (const Peak& cell : band.cells) {
      if (cell.value > 0 && std::isfinite(cell.value)) values.push_back(cell.value);
    }
  }
  if (values.empty()) return Axis::linear(0, 1);
  std::ranges::sort(values);
  if (shares) return Axis::linear(0, values.back());
  const double low = values[values.size() / 100];
  const double high = values[values.size() - 1 - values.size() / 200];
  return high / low >= 8 ? Axis::logarithmic(low, high, 10) : Axis::linear(low, high);
}

/// A row label keeps the end of a long name, which is its most specific part.
std::string tail_of(const std::string& name) {
  constexpr std::size_t kLongest = 32;
  if (name.size() <= kLongest) return name;
  std::size_t begin = name.size() - kLongest + 3;
  while (begin < name.size() && (name[begin] & 0xC0) == 0x80) ++begin;
  return "…" + name.substr(begin);
}

std::string value_of(const Peak& peak) {
  return std::isinf(peak.value) ? "not finite" : brief(peak.value);
}

std::string colour_legend(const Axis& colours, const Frame& bar, bool non_finite) {
  constexpr int kShades = 48;
  std::string drawn;
  for (int i = 0; i < kShades; ++i) {
    drawn += box({bar.left, bar.y((i + 1.0) / kShades) - 0.5, bar.right, bar.y(1.0 * i / kShades)},
                 fill_at((i + 0.5) / kShades), "");
  }
  for (const auto& [value, text] : colours.ticks)
    drawn += label(bar.right + 6, bar.y(colours.share(value)) + 4, "", text);
  if (!non_finite) return drawn;
  return drawn + box({bar.left, bar.top - 15, bar.right, bar.top - 5}, kNonFiniteFill, "") +
         label(bar.right + 6, bar.top - 6, "", "NaN, inf");
}

}  // namespace

std::string heat_map(const Run& run, std::size_t statistic, double width) {
  const std::vector<Band> bands = bands_of(run.layers, statistic);
  if (bands.empty()) return "";
  const Axis colours = colours_for(bands, kStatistics[statistic] == std::string_view("zero_share"));
  const Axis steps = Axis::of_steps(run.extent, 8);
  const auto count = static_cast<double>(bands.size());
  const double row_height = std::clamp(std::floor(340 / count), 11.0, 120.0);
  std::size_t letters = 0;
  for (const Band& band : bands) letters = std::max(letters, tail_of(band.name).size());
  const Frame frame{6.1 * static_cast<double>(letters) + 10, 16, width - 76,
                    16 + count * row_height};

  std::string names, cells;
  bool non_finite = false;
  double top = frame.top;
  const auto& columns = run.layers.columns.spans();
  for (const auto& [name, record, peaks] : bands) {
    names += label(
        frame.left - 8, top + row_height / 2 + 3, "end name",
        cat(escaped(tail_of(name)), "<title>", escaped(name), ". Largest: ", escaped(record.tensor),
            ", ", value_of(record), " at step ", with_commas(record.step), "</title>"));
    Frame cell{0, top, std::floor(frame.left), top + row_height};
    for (std::size_t c = 0; c < columns.size(); ++c) {
      // A column reaches halfway to its neighbours.
      const double edge =
          c + 1 == columns.size()
              ? 1
              : steps.share(static_cast<double>(columns[c].last + columns[c + 1].first) / 2);
      cell.left = cell.right;
      cell.right = std::max(std::round(frame.x(edge)), cell.left + 1);
      if (peaks[c].empty()) continue;
      const bool bad = std::isinf(peaks[c].value);
      non_finite |= bad;
      cells += box(cell, bad ? kNonFiniteFill : fill_at(colours.share(peaks[c].value)),
                   cat(steps_between(columns[c].first, columns[c].last), ": ", value_of(peaks[c])));
    }
    top += row_height;
  }
  cells += colour_legend(colours, {width - 62, frame.top, width - 52, frame.bottom}, non_finite);
  for (const Kind kind : {Kind::non_finite, Kind::spike})
    names += marks(run, kind, steps, frame, false);
  return svg(
      width, frame.bottom + 20,
      cat("<g shape-rendering='crispEdges'>", cells, "</g>", names, step_labels(steps, frame)));
}

}  // namespace halfstep::cli::report
