// A run as one HTML page.
#include <numeric>

#include "chart.h"
#include "core/text.h"
#include "style.h"
#include "summary.h"
#include "words.h"

namespace halfstep::cli::report {
namespace {

constexpr std::size_t kMostRanksShown = 16;

/// These helpers take markup, so the caller escapes any text from the log.
std::string element(const char* tag, std::string_view style, const std::string& inside) {
  return cat("<", tag, style.empty() ? "" : cat(" class='", style, "'"), ">", inside, "</", tag,
             ">");
}

std::string row(const char* style, const std::string& cards) {
  return cards.empty() ? "" : element("div", cat("row ", style), cards) + "\n";
}

std::string card(const std::string& title, const std::string& note, const std::string& inside) {
  return element("section", "", element("h2", "", title + element("small", "", note)) + inside);
}

std::string tile(const char* title, const std::string& figure, const std::string& note,
                 const char* tone = "") {
  return element(
      "section", cat("tile ", tone),
      element("small", "", title) + element("b", "", figure) + element("small", "", note));
}

std::string signed_label(Kind kind) {
  const KindNames names = names_of(kind);
  return cat(element("i", names.key, names.sign), " ", names.label);
}

std::string name_of(std::string_view name) { return escaped(clipped(name, 60)); }

std::string bar(const char* style, double seconds, double longest) {
  const double share = seconds / longest;
  return cat("<span class='", style,
             "' style='width:", px(share > 0 ? 100 * std::min(share, 1.0) : 0), "%'></span>");
}

std::string bar_row(const std::string& name, const std::string& bars, const std::string& figure) {
  return element("tr", "",
                 element("td", "tight", name) + element("td", "", element("div", "bar", bars)) +
                     element("td", "tight", figure));
}

std::set<std::int64_t> slow_ranks(const Run& run) {
  std::set<std::int64_t> ranks;
  for (const auto& entry : run[Kind::slow].culprits) ranks.insert(*entry.second.ranks.begin());
  return ranks;
}

std::string header(const Run& run, const std::string& title) {
  std::string key;
  for (const Kind kind :
       {Kind::spike, Kind::non_finite, Kind::mismatch, Kind::resume, Kind::error}) {
    if (run[kind].count > 0) key += element("span", "", signed_label(kind));
  }
  return element("header", "",
                 element("h1", "", "<span>halfstep</span> " + title) +
                     element("p", "", escaped(outline_of(run))) + element("p", "key", key));
}

std::string tiles(const Run& run) {
  if (run.steps == 0) return "";
  std::string all =
      tile("Steps", with_commas(run.steps), run.seconds > 0 ? "in " + duration(run.seconds) : "");
  if (!run.loss.empty())
    all += tile("Loss", brief(run.loss.last.value, 4), "from " + brief(run.loss.first.value, 4));
  all += tile("Skipped", with_commas(run.skipped),
              cat(plural(run[Kind::spike].count, "spike"), ", ",
                  with_commas(run[Kind::non_finite].count), " non-finite"),
              run.skipped > 0 ? "spike" : "good");
  if (seconds_per_step(run) > 0)
    all += tile("Optimizer step", duration(seconds_per_step(run)), "on average");
  if (!run.rank_times.empty()) {
    const auto slow = slow_ranks(run);
    all += tile("Slow ranks",
                slow.empty()       ? "none"
                : slow.size() == 1 ? cat("rank ", *slow.begin())
                                   : plural(std::ssize(slow), "rank"),
                "of " + plural(std::ssize(run.rank_times), "rank"), slow.empty() ? "good" : "slow");
  }
  if (run.replica_checks > 0) {
    const std::int64_t bad = run[Kind::mismatch].count;
    all += tile("Replicas", bad > 0 ? "differ" : "agree",
                cat("in ", bad > 0 ? cat(bad, " of ") : "", plural(run.replica_checks, "check")),
                bad > 0 ? "mismatch" : "good");
  }
  return row("", all);
}

std::string chart_card(const Run& run, const std::string& title, const Series& series,
                       const ChartOptions& options) {
  if (series.empty()) return "";
  return card(title, "last " + brief(series.last.value, 4), chart(run, series, options));
}

std::string main_charts(const Run& run) {
  ChartOptions options{
      .width = run.loss.empty() || run.norm.empty() ? 1118.0 : 536.0,
      .height = 200,
      .colour = "#5eead4",
      .log_from = 10,
      .marked = {Kind::resume, Kind::non_finite, Kind::spike, Kind::mismatch, Kind::error}};
  const std::string loss = chart_card(run, "Loss", run.loss, options);
  options.colour = "#7aa7ff";
  return row("", loss + chart_card(run, "Gradient norm", run.norm, options));
}

std::string small_charts(const Run& run) {
  const std::vector skips{Kind::non_finite, Kind::spike};
  std::string all =
      chart_card(run, "Clip coefficient", run.clip, {.colour = "#c4a7ff", .marked = skips}) +
      chart_card(run, "Loss scale", run.scale,
                 {.colour = "#7dd3fc", .log_from = 2, .log_base = 2, .marked = skips});
  for (const auto& [name, series] : run.values.items)
    all += chart_card(run, name_of(name), series, {.colour = "#5eead4"});
  for (const auto& [name, series] : run.groups.items) {
    all += chart_card(run, "Norm of group " + name_of(name), series,
                      {.colour = "#7aa7ff", .log_from = 10});
  }
  return row("thirds", all);
}

/// The heat maps, with radio buttons that switch between them.
std::string heat_maps(const Run& run) {
  // The entries are in the order of kStatistics.
  constexpr std::array kTitles{"Gradient norm", "Update / weight", "Share of zeros", "Weight norm"};
  std::string tabs, maps;
  for (std::size_t s = 0; s < kTitles.size(); ++s) {
    const std::string map = heat_map(run, s, 734);
    if (map.empty()) continue;
    tabs += cat("<input type='radio' name='map' id='t", s, tabs.empty() ? "' checked" : "'",
                "><label for='t", s, "'>", kTitles[s], "</label>");
    maps += cat("<div id='m", s, "'>", map, "</div>");
  }
  if (maps.empty()) return "";
  return element("section", "maps",
                 cat("<h2>Layers<small>the largest value in each cell</small></h2>", tabs, maps));
}

std::string findings(const Run& run) {
  const std::size_t kinds = findings_in(run, 0).size();
  std::string all;
  for (const auto& [kind, headline, details] : findings_in(run, kinds > 4 ? 2 : 4)) {
    std::string items;
    for (const std::string& detail : details) items += element("li", "", escaped(detail));
    all += element("div", cat("finding ", names_of(kind).key),
                   element("b", "", headline) + element("ul", "", items));
  }
  if (all.empty()) {
    all =
        element("div", "finding good",
                run.steps > 0 ? "No skipped step, warning or error." : "The log has no steps yet.");
  }
  return card("What happened", "", all);
}

std::string phases(const Run& run) {
  const double total = seconds_per_step(run);
  if (total <= 0) return "";
  std::string rows;
  for (const auto& [name, times] : run.phases.items)
    rows += bar_row(name_of(name), bar("good", times.mean, total), duration(times.mean));
  return card("Time per phase", "the mean of a step", element("table", "bars", rows));
}

std::string sections(const Run& run) {
  if (run.sections.empty()) return "";
  const bool rates = std::ranges::any_of(
      run.sections, [](const Section& section) { return section.throughput.has_value(); });
  std::string rows =
      cat("<tr><th>In the last report</th><th>least</th><th>median</th><th>most</th>",
          rates ? "<th>work / s</th>" : "", "</tr>");
  for (const auto& [name, times, throughput] : run.sections) {
    std::string cells = element("td", "", name_of(name));
    for (const auto& [seconds, rank] : times)
      cells += element("td", "", cat(duration(seconds), " <small>rank ", rank, "</small>"));
    if (rates) cells += element("td", "", throughput ? brief(*throughput) : "");
    rows += element("tr", "", cells);
  }
  return element("table", "ruled", rows);
}

std::string ranks(const Run& run) {
  const std::vector<RankTime>& times = run.rank_times;
  if (times.empty()) return "";
  const auto slow = slow_ranks(run);
  std::vector<std::int64_t> shown(times.size());
  std::iota(shown.begin(), shown.end(), 0);
  std::string note = "<i class='compute'>■</i> compute <i class='waiting'>■</i> waiting, per step";
  if (shown.size() > kMostRanksShown) {
    std::ranges::stable_sort(shown, std::greater{}, [&](std::int64_t rank) {
      return std::pair{slow.contains(rank), times[rank].compute.mean};
    });
    shown.resize(kMostRanksShown);
    note += cat("; the slowest ", shown.size(), " of ", times.size());
  }
  double longest = 0;
  for (const auto& [compute, waiting] : times)
    longest = std::max(longest, compute.mean + waiting.mean);
  std::string rows;
  for (const std::int64_t rank : shown) {
    const auto& [compute, waiting] = times[rank];
    rows += bar_row(cat("rank ", rank, slow.contains(rank) ? " <i class='slow'>slow</i>" : ""),
                    bar(slow.contains(rank) ? "slow" : "compute", compute.mean, longest) +
                        bar("waiting", waiting.mean, longest),
                    cat(duration(compute.mean), " <small>+ ", duration(waiting.mean), "</small>"));
  }
  return card("Ranks", note, element("table", "bars", rows) + sections(run));
}

std::string events(const Run& run) {
  std::multimap<std::int64_t, std::string> by_step;
  std::int64_t total = 0;
  for (const Kind kind : kKinds) {
    total += run[kind].count;
    for (const auto& [step, text] : run[kind].kept) {
      std::string line = text;
      std::ranges::replace(line, '\n', ' ');
      by_step.emplace(step, element("td", "tight", with_commas(step)) +
                                element("td", "tight", signed_label(kind)) +
                                element("td", "", escaped(line)));
    }
  }
  if (total == 0) return "";
  std::string rows = "<tr><th class='tight'>Step</th><th>Event</th><th></th></tr>";
  for (const auto& entry : by_step) rows += element("tr", "", entry.second) + "\n";
  return card("Events",
              total > std::ssize(by_step) ? cat("the first and last ", Events::kKept / 2,
                                                " of each kind, of ", with_commas(total), " in all")
                                          : "",
              element("table", "ruled", rows));
}

std::string footer(const Run& run) {
  std::string notes;
  if (!run.version.empty()) notes += cat("Logged by halfstep ", escaped(run.version), ". ");
  if (run.steps > 0) {
    notes +=
        "Where steps share a point, the line is their mean and the band their range. "
        "× marks a value that is not finite. ";
  }
  if (run.values.more) notes += cat("Only the first ", kMostValues, " other values are shown. ");
  if (run.groups.more) notes += cat("Only the first ", kMostGroups, " groups are shown. ");
  for (const std::string& omission : omissions_in(run)) notes += omission + " ";
  return element("footer", "", notes);
}

}  // namespace

std::string page_of(const Run& run, std::string_view title) {
  return cat(
      "<!DOCTYPE html>\n<html lang='en'><head><meta charset='utf-8'>"
      "<meta name='viewport' content='width=device-width'>"
      "<meta http-equiv='Content-Security-Policy' content=\"default-src 'none'; style-src "
      "'unsafe-inline'\"><title>",
      escaped(title), " · halfstep</title><style>", kStyle, "</style></head><body>\n",
      header(run, escaped(title)), tiles(run), main_charts(run),
      row("", heat_maps(run) + findings(run)), small_charts(run), row("", phases(run) + ranks(run)),
      row("", events(run)), footer(run), "</body></html>\n");
}

}  // namespace halfstep::cli::report
