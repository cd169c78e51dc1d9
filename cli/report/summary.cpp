#include "summary.h"

#include <utility>

#include "../terminal.h"
#include "core/text.h"
#include "words.h"

namespace halfstep::cli::report {
namespace {

/// The first few items, and how many others there are.
template <class Numbers>
std::string listed(const Numbers& numbers, std::int64_t total) {
  std::string text;
  std::int64_t shown = 0;
  for (const std::int64_t number : numbers) {
    if (shown == 6) break;
    text += cat(shown++ == 0 ? "" : ", ", number);
  }
  return total > shown ? cat(text, " and ", with_commas(total - shown), " more") : text;
}

std::string steps_of(const Events& events) {
  std::vector<std::int64_t> steps;
  steps.reserve(events.kept.size());
  for (const Event& event : events.kept) steps.push_back(event.step);
  return cat(events.count == 1 ? "step " : "steps ", listed(steps, events.count),
             events.count > 6 ? cat(", up to ", steps.back()) : "");
}

/// The culprits, with the most often named first.
std::vector<Culprit> ranked(const Events& events) {
  std::vector<Culprit> all;
  all.reserve(events.culprits.size());
  for (const auto& entry : events.culprits) all.push_back(entry.second);
  std::ranges::stable_sort(all, [](const Culprit& a, const Culprit& b) {
    return std::tie(a.count, a.worst) > std::tie(b.count, b.worst);
  });
  return all;
}

std::string headline_of(Kind kind, const Run& run) {
  const Events& events = run[kind];
  const std::string steps = steps_of(events);
  switch (kind) {
    case Kind::error:
      return cat("Error at step ", run.error->step,
                 events.count > 1 ? cat(", the last of ", events.count) : "");
    case Kind::mismatch:
      return cat("Replicas differ in ", events.count, " of ", plural(run.replica_checks, "check"),
                 ": ", steps);
    case Kind::slow:
      return cat("Slow ranks in ", plural(events.count, "report"));
    case Kind::spike:
      return cat(plural(events.count, "spike"), " skipped: ", steps);
    case Kind::non_finite:
      return cat(plural(events.count, "non-finite step"), " skipped: ", steps);
    case Kind::warning:
      return plural(events.count, "warning");
    case Kind::resume:
      break;
  }
  return cat(plural(events.count, "resume"), ", superseding ", plural(run.superseded, "step"));
}

std::string detail_of(Kind kind, const Culprit& c) {
  const std::string ranks =
      cat(c.ranks.size() == 1 ? "rank " : "ranks ", listed(c.ranks, std::ssize(c.ranks)));
  const std::string when =
      c.count == 1 ? cat("at step ", c.first)
                   : cat(with_commas(c.count), " times in steps ", c.first, " to ", c.last);
  if (kind == Kind::slow)
    return cat(ranks, " in ", c.name, ": up to ", brief(c.worst), "x as long, ", when);
  if (kind == Kind::spike) return cat(c.name, ": norm up to ", brief(c.worst), ", ", when);
  return cat(c.name, c.ranks.empty() ? "" : " on " + ranks, ", ", when);
}

std::vector<std::string> details_of(Kind kind, const Run& run, std::size_t most) {
  std::vector<std::string> details;
  if (kind == Kind::error) {
    constexpr std::size_t kMostLines = 40;
    for (std::string_view rest = run.error->text; !rest.empty() && details.size() < kMostLines;) {
      details.emplace_back(rest.substr(0, rest.find('\n')));
      rest.remove_prefix(std::min(details.back().size() + 1, rest.size()));
    }
    return details;
  }
  const Events& events = run[kind];
  std::int64_t total = std::ssize(events.culprits);
  if (kind == Kind::warning || kind == Kind::resume) {
    total = events.count;
    for (const auto& [step, text] : events.kept) details.push_back(cat("step ", step, ": ", text));
  }
  for (const Culprit& culprit : ranked(events)) details.push_back(detail_of(kind, culprit));
  if (details.size() > most) {
    details.resize(most);
    details.push_back(cat("and ", with_commas(total - std::ssize(details)), " more"));
  }
  if (events.most_in_cut_list > 0) {
    details.push_back(cat("Up to ", with_commas(events.most_in_cut_list),
                          " tensors were at fault in one step. The log names only the last few."));
  }
  return details;
}

/// A number as the log writes it: NaN and the infinities are strings.
Json strict(double value) {
  if (std::isfinite(value)) return value;
  return std::isnan(value) ? "NaN" : value > 0 ? "Infinity" : "-Infinity";
}

Json json_of(const Series& series) {
  if (series.empty()) return nullptr;
  const Envelope all = series.whole();
  return {{"first", strict(series.first.value)},
          {"last", strict(series.last.value)},
          {"min", all.count > 0 ? Json(all.low) : Json()},
          {"max", all.count > 0 ? Json(all.high) : Json()},
          {"non_finite", all.non_finite}};
}

Json json_of(const Events& events) {
  Json json{{"count", events.count}, {"events", Json::array()}, {"names", Json::array()}};
  for (const auto& [step, text] : events.kept)
    json["events"].push_back({{"step", step}, {"text", text}});
  for (const Culprit& c : ranked(events)) {
    json["names"].push_back({{"name", c.name},
                             {"ranks", c.ranks},
                             {"count", c.count},
                             {"first_step", c.first},
                             {"last_step", c.last}});
  }
  return json;
}

Json json_of(const Run& run) {
  Json json{{"ok", true},
            {"rule", run.rule},
            {"ranks", run.ranks},
            {"steps", run.steps},
            {"first_step", run.steps > 0 ? Json(run.norm.first.step) : Json()},
            {"last_step", run.steps > 0 ? Json(run.norm.last.step) : Json()},
            {"skipped", run.skipped},
            {"superseded", run.superseded},
            {"cut_line", run.cut_line > 0 ? Json(run.cut_line) : Json()},
            {"unknown_lines", run.unknown_lines},
            {"replica_checks", run.replica_checks},
            {"loss", json_of(run.loss)},
            {"grad_norm", json_of(run.norm)},
            {"loss_scale", json_of(run.scale)},
            {"values", Json::object()},
            {"phases", Json::object()}};
  for (const auto& [name, series] : run.values.items) json["values"][name] = json_of(series);
  for (const auto& [name, times] : run.phases.items) json["phases"][name] = times.mean;
  for (const Kind kind : kKinds) json[names_of(kind).key] = json_of(run[kind]);
  return json;
}

std::string course_of(const char* name, const Series& series) {
  if (series.empty()) return "";
  const std::int64_t bad = series.whole().non_finite;
  return cat(name, ": ", brief(series.first.value, 4), " at step ", series.first.step, ", ",
             brief(series.last.value, 4), " at step ", series.last.step,
             bad > 0 ? cat("; not finite ", plural(bad, "time")) : "", "\n");
}

std::string text_of(const Run& run) {
  std::string text = cat(printable(outline_of(run)), "\n", plural(run.steps, "step"), ", ",
                         with_commas(run.skipped), " skipped",
                         run.seconds > 0 ? ", in " + duration(run.seconds) : "", "\n",
                         course_of("Loss", run.loss), course_of("Gradient norm", run.norm));
  if (seconds_per_step(run) > 0) {
    text += cat("Optimizer step: ", duration(seconds_per_step(run)));
    const char* separator = " (";
    for (const auto& [name, times] : run.phases.items)
      text +=
          cat(std::exchange(separator, ", "), printable(clipped(name)), " ", duration(times.mean));
    text += ")\n";
  }
  if (run.replica_checks > 0 && run[Kind::mismatch].count == 0)
    text += cat("Replicas agree in ", plural(run.replica_checks, "check"), ".\n");
  for (const std::string& omission : omissions_in(run)) text += omission + "\n";
  for (const Finding& finding : findings_in(run, 5)) {
    text += cat("\n", finding.headline, "\n");
    for (const std::string& detail : finding.details) text += cat("  ", printable(detail), "\n");
  }
  return text;
}

}  // namespace

KindNames names_of(Kind kind) {
  constexpr std::array<KindNames, kKinds.size()> kNames{{{"error", "error", "■"},
                                                         {"mismatch", "replicas differ", "≠"},
                                                         {"slow", "slow rank", "►"},
                                                         {"spike", "spike", "▲"},
                                                         {"non_finite", "non-finite", "●"},
                                                         {"warning", "warning", "▼"},
                                                         {"resume", "resume", "◆"}}};
  return kNames[static_cast<std::size_t>(kind)];
}

std::vector<Finding> findings_in(const Run& run, std::size_t most_details) {
  std::vector<Finding> findings;
  for (const Kind kind : kKinds) {
    if (run[kind].count > 0)
      findings.push_back({kind, headline_of(kind, run), details_of(kind, run, most_details)});
  }
  return findings;
}

std::vector<std::string> omissions_in(const Run& run) {
  std::vector<std::string> all;
  if (run.unknown_lines > 0) {
    all.push_back(cat("Left out ", plural(run.unknown_lines, "line"),
                      " of an unknown type, from line ", run.first_unknown_line, "."));
  }
  if (run.cut_line > 0)
    all.push_back(cat("Line ", run.cut_line, " is cut short, and was left out."));
  return all;
}

std::string outline_of(const Run& run) {
  return cat(
      run.rule, run.rule.empty() ? "" : ", ", run.ranks > 1 ? plural(run.ranks, "rank") + ", " : "",
      run.steps > 0 ? steps_between(run.norm.first.step, run.norm.last.step) : "no steps yet");
}

double seconds_per_step(const Run& run) {
  double seconds = 0;
  for (const auto& phase : run.phases.items) seconds += phase.second.mean;
  return seconds;
}

Result summary_of(const Run& run) { return {json_of(run), text_of(run)}; }

}  // namespace halfstep::cli::report
