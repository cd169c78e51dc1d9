#include "monitor/log_lines.h"

#include <halfstep/backends.h>

#include <algorithm>
#include <chrono>
#include <cmath>

#include "core/text.h"
#include "monitor/json_line.h"

namespace halfstep::monitor {
namespace {

constexpr int kLogVersion = 1;
constexpr std::size_t kMostFaultsLogged = 16;

void add_time(JsonLine& line) {
  const auto now = std::chrono::system_clock::now().time_since_epoch();
  line.key("time").real(std::chrono::duration<double>(now).count(), 13);
}

void add_cause(JsonLine& line, const Report& report) {
  line.add("reason", to_string(report.reason));
  if (report.reason == SkipReason::spike) {
    line.add("spike_limit", report.spike_limit).key("grown").open('[');
    for (const auto& [name, norm, usual] : report.grown) {
      line.open('{').add("name", name).add("norm", norm).add("usual", usual).close();
    }
    line.close();
    return;
  }
  // The last ones, since a fault spreads from its layer to those before it.
  const std::span all(report.non_finite);
  const auto listed = all.last(smaller(all.size(), kMostFaultsLogged));
  line.key("non_finite").open('[');
  for (const auto& [name, rank, nans, infs, too_large] : listed) {
    line.open('{').add("name", name).add("rank", rank).add("nans", nans).add("infs", infs);
    line.add("too_large", too_large).close();
  }
  line.close();
  if (listed.size() < all.size()) line.add("more", all.size() - listed.size());
}

void add_spread(JsonLine& line, const RankSpread& spread) {
  line.key("min").real(spread.min, 4).add("min_rank", spread.min_rank);
  line.key("median").real(spread.median, 4).add("median_rank", spread.median_rank);
  line.key("max").real(spread.max, 4).add("max_rank", spread.max_rank);
}

void add_seconds(JsonLine& line, const char* key, const std::vector<double>& seconds) {
  line.key(key).open('[');
  for (const double item : seconds) line.real(item, 4);
  line.close();
}

}  // namespace

std::string start_line(i64 step, std::string_view rule, int ranks) {
  JsonLine line("start", step);
  line.add("format", "halfstep-log").add("format_version", kLogVersion).add("version", version());
  add_time(line);
  return line.add("rule", rule).add("ranks", ranks).text();
}

std::string step_line(const Report& report) {
  JsonLine line("step", report.step);
  add_time(line);
  line.add("skipped", report.skipped).add("grad_norm", report.grad_norm);
  line.add("clip_coef", report.clip_coef).add("loss_scale", report.loss_scale);
  line.add("next_loss_scale", report.next_loss_scale);
  const Timings& t = report.timings;
  line.key("timings").open('{').key("prepare").real(t.prepare, 3).key("measure").real(t.measure, 3);
  line.key("combine").real(t.combine, 3).key("decide").real(t.decide, 3);
  line.key("update").real(t.update, 3).close();
  if (report.groups.size() > 1) {
    line.key("group_norms").open('{');
    for (std::size_t g = 0; g < report.groups.size(); ++g) {
      const std::string& name = report.groups[g].name;
      const bool unique =
          !name.empty() && std::ranges::count(report.groups, name, &GroupReport::name) == 1;
      line.add(unique ? name : cat(g), report.groups[g].grad_norm);
    }
    line.close();
  }
  if (report.skipped) add_cause(line, report);
  return line.text();
}

std::string tensors_line(i64 step, const TensorTable& table) {
  JsonLine line("tensors", step);
  const auto add_list = [&](const char* key, const auto& add_item) {
    line.key(key).open('[');
    for (std::size_t i = 0; i < table.names.size(); ++i) {
      if (table.tensor_stats[i].elements > 0) add_item(table.names[i], table.tensor_stats[i]);
    }
    line.close();
  };
  const auto add_if = [&](bool known, double number) {
    known ? line.real(number, 7) : line.value(std::optional<double>());
  };
  using Name = const std::string&;
  using Sums = const math::TensorStats&;
  add_list("names", [&](Name name, Sums) { line.value(name); });
  add_list("grad_norm",
           [&](Name, Sums s) { add_if(true, std::sqrt(s.gradient_squares) * table.unscale); });
  add_list("weight_norm",
           [&](Name, Sums s) { add_if(table.has_weights, std::sqrt(s.weight_squares)); });
  add_list("update_ratio", [&](Name, Sums s) {
    add_if(table.has_updates && s.weight_squares != 0,
           std::sqrt(s.update_squares / s.weight_squares));
  });
  add_list("zero_share", [&](Name, Sums s) { add_if(true, s.zeros / s.elements); });
  return line.text();
}

std::string values_line(i64 step, std::span<const std::pair<std::string, double>> values) {
  JsonLine line("values", step);
  for (const auto& [name, value] : values) line.add(name, value);
  return line.text();
}

std::string replicas_line(i64 step, std::span<const Mismatch> mismatches) {
  JsonLine line("replicas", step);
  line.key("mismatches").open('[');
  for (const auto& [name, label, ranks] : mismatches) {
    line.open('{').add("name", name).add("tensor", label).key("ranks").open('[');
    for (const int rank : ranks) line.value(rank);
    line.close().close();
  }
  return line.close().text();
}

std::string stragglers_line(i64 step, const StragglerReport& report) {
  JsonLine line("stragglers", step);
  line.add("steps", report.steps).key("sections").open('[');
  for (const auto& [name, waits, seconds, throughput] : report.sections) {
    add_spread(line.open('{').add("name", name).add("waits", waits), seconds);
    if (throughput) {
      add_spread(line.key("throughput").open('{'), *throughput);
      line.close();
    }
    line.close();
  }
  add_seconds(line.close(), "compute", report.compute);
  add_seconds(line, "waiting", report.waiting);
  line.key("slow").open('[');
  for (const SlowRank& slow : report.slow) {
    line.open('{').add("rank", slow.rank).add("section", slow.section);
    line.key("ratio").real(slow.ratio, 4).add("reports", slow.reports).close();
  }
  return line.close().text();
}

std::string text_line(std::string_view type, i64 step, std::string_view text) {
  return JsonLine(type, step).add("text", text).text();
}

}  // namespace halfstep::monitor
