// Formats a straggler report as text.
#include "core/text.h"

#include <halfstep/stragglers.h>

#include <algorithm>
#include <array>

namespace halfstep {
namespace {

/// Beyond this many ranks, only the slow ones get a line.
constexpr std::size_t kMostListedRanks = 16;

std::string as_time(double seconds) { return fixed(seconds * 1e3, 2) + " ms"; }
std::string as_throughput(double throughput) { return roughly(throughput, 4) + "/s"; }

using Row = std::array<std::string, 4>;

Row row_of(std::string label, const RankSpread& spread, std::string (*show)(double)) {
  const auto cell = [show](double value, int rank) { return cat(show(value), " (", rank, ")"); };
  return {std::move(label), cell(spread.min, spread.min_rank),
          cell(spread.median, spread.median_rank), cell(spread.max, spread.max_rank)};
}

std::string aligned(const std::vector<Row>& rows) {
  std::array<std::size_t, 4> widths{};
  for (const Row& row : rows) {
    for (std::size_t i = 0; i < row.size(); ++i) widths[i] = std::max(widths[i], row[i].size());
  }
  std::string text;
  for (const Row& row : rows) {
    text += cat("\n", row[0], std::string(widths[0] - row[0].size(), ' '));
    for (std::size_t i = 1; i < row.size(); ++i) {
      text += cat(std::string(widths[i] + 2 - row[i].size(), ' '), row[i]);
    }
  }
  return text;
}

}  // namespace

std::string to_string(const SlowRank& slow) {
  return cat("Rank ", slow.rank, " is slow: in '", printable(slow.section), "' it takes ",
             fixed(slow.ratio, 1), " times as long as the others (", slow.reports,
             slow.reports == 1 ? " report)." : " reports in a row).");
}

std::string to_string(const StragglerReport& report) {
  std::vector<Row> rows{{"section", "min (rank)", "median (rank)", "max (rank)"}};
  for (const SectionReport& section : report.sections) {
    rows.push_back(row_of(printable(section.name) + (section.waits ? " (waits)" : ""),
                          section.seconds, as_time));
    if (section.throughput) rows.push_back(row_of("  work", *section.throughput, as_throughput));
  }
  std::string text = cat("Step ", report.step, ", medians of ", report.steps,
                         report.steps == 1 ? " step" : " steps", aligned(rows));
  for (int rank = 0; rank < std::ssize(report.compute); ++rank) {
    const bool is_slow = std::ranges::count(report.slow, rank, &SlowRank::rank) > 0;
    if (!is_slow && report.compute.size() > kMostListedRanks) continue;
    text += cat("\nRank ", rank, " computes for ", as_time(report.compute[rank]), " and waits for ",
                as_time(report.waiting[rank]), ".");
  }
  for (const SlowRank& slow : report.slow) text += cat("\n", to_string(slow));
  return text;
}

}  // namespace halfstep
