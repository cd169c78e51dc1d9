#include <halfstep/backends.h>

#include <algorithm>
#include <charconv>
#include <chrono>
#include <cmath>
#include <nlohmann/json.hpp>

#include "core/text.h"
#include "monitor/messages.h"

namespace halfstep::monitor {
namespace {

using Json = nlohmann::ordered_json;
using Object = Json::object_t;  // A vector of pairs: emplace_back() adds a key without a search.

constexpr int kLogVersion = 1;
constexpr std::size_t kMostFaultsLogged = 16;

/// A float for the log, rounded to `digits` significant digits unless that is 0. NaN and the
/// infinities become strings, which strict JSON allows.
Json real(std::optional<double> number, int digits = 0) {
  if (!number) return nullptr;
  if (std::isnan(*number)) return "NaN";
  if (std::isinf(*number)) return *number > 0 ? "Infinity" : "-Infinity";
  if (digits > 0) {
    const std::string text = roughly(*number, digits);
    std::from_chars(text.data(), text.data() + text.size(), *number);
  }
  return *number;
}

Json unix_time() {
  const auto now = std::chrono::system_clock::now().time_since_epoch();
  return real(std::chrono::duration<double>(now).count(), 13);
}

/// The line's text, with its line feed. Bytes that are not UTF-8 become U+FFFD.
std::string dump_line(Object line) {
  return Json(std::move(line)).dump(-1, ' ', false, Json::error_handler_t::replace) + '\n';
}

/// The JSON array of `to_json(item)` for each item.
template <class Items, class ToJson>
Json array_of(const Items& items, const ToJson& to_json) {
  Json array = Json::array();
  for (const auto& item : items) array.push_back(to_json(item));
  return array;
}

void add_skip_reason(Object& line, const Report& report) {
  line["reason"] = to_string(report.reason);
  if (report.reason == SkipReason::spike) {
    line["spike_limit"] = real(report.spike_limit);
    line["grown"] = array_of(report.grown, [](const Growth& g) {
      return Object{{"name", g.name}, {"norm", real(g.norm)}, {"usual", real(g.usual)}};
    });
    return;
  }
  // The last tensors are listed, since backward spreads a NaN from its layer to those before it.
  const std::span all(report.non_finite);
  const auto listed = all.last(smaller(all.size(), kMostFaultsLogged));
  line["non_finite"] = array_of(listed, [](const NonFinite& n) {
    return Object{{"name", n.name},
                  {"rank", n.rank},
                  {"nans", n.nans},
                  {"infs", n.infs},
                  {"too_large", n.too_large}};
  });
  if (listed.size() < all.size()) line["more"] = all.size() - listed.size();
}

Object spread_of(const RankSpread& spread) {
  return {{"min", real(spread.min, 4)},       {"min_rank", spread.min_rank},
          {"median", real(spread.median, 4)}, {"median_rank", spread.median_rank},
          {"max", real(spread.max, 4)},       {"max_rank", spread.max_rank}};
}

}  // namespace

std::string start_line(i64 step, std::string_view rule, int ranks) {
  return dump_line({{"type", "start"},
                    {"step", step},
                    {"format", "halfstep-log"},
                    {"format_version", kLogVersion},
                    {"version", version()},
                    {"time", unix_time()},
                    {"rule", rule},
                    {"ranks", ranks}});
}

std::string step_line(const Report& report) {
  Object line{{"type", "step"},
              {"step", report.step},
              {"time", unix_time()},
              {"skipped", report.skipped},
              {"grad_norm", real(report.grad_norm)},
              {"clip_coef", real(report.clip_coef)},
              {"loss_scale", real(report.loss_scale)},
              {"next_loss_scale", real(report.next_loss_scale)}};
  const Timings& t = report.timings;
  line["timings"] = Object{{"prepare", real(t.prepare, 3)},
                           {"measure", real(t.measure, 3)},
                           {"combine", real(t.combine, 3)},
                           {"decide", real(t.decide, 3)},
                           {"update", real(t.update, 3)}};
  if (report.groups.size() > 1) {
    Object norms;
    for (std::size_t g = 0; g < report.groups.size(); ++g) {
      const std::string& name = report.groups[g].name;
      const bool unique =
          !name.empty() && std::ranges::count(report.groups, name, &GroupReport::name) == 1;
      norms.emplace_back(unique ? name : cat(g), real(report.groups[g].grad_norm));
    }
    line["group_norms"] = std::move(norms);
  }
  if (report.skipped) add_skip_reason(line, report);
  return dump_line(std::move(line));
}

std::string tensors_line(i64 step, const TensorTable& table) {
  Object line{{"type", "tensors"}, {"step", step}};
  for (const char* key : {"names", "grad_norm", "weight_norm", "update_ratio", "zero_share"})
    line[key] = Json::array();
  for (std::size_t i = 0; i < table.names.size(); ++i) {
    const math::TensorStats& s = table.tensor_stats[i];
    if (s.elements <= 0) continue;
    const bool has_ratio = table.has_updates && s.weight_squares != 0;
    line["names"].push_back(table.names[i]);
    line["grad_norm"].push_back(real(std::sqrt(s.gradient_squares) * table.unscale, 7));
    line["weight_norm"].push_back(table.has_weights ? real(std::sqrt(s.weight_squares), 7)
                                                    : Json());
    line["update_ratio"].push_back(
        has_ratio ? real(std::sqrt(s.update_squares / s.weight_squares), 7) : Json());
    line["zero_share"].push_back(real(s.zeros / s.elements, 7));
  }
  return dump_line(std::move(line));
}

std::string values_line(i64 step, std::span<const std::pair<std::string, double>> values) {
  Object line{{"type", "values"}, {"step", step}};
  for (const auto& [name, value] : values) line.emplace_back(name, real(value));
  return dump_line(std::move(line));
}

std::string replicas_line(i64 step, std::span<const Mismatch> mismatches) {
  Json found = Json::array();
  for (const auto& [name, label, ranks] : mismatches)
    found.push_back(Object{{"name", name}, {"tensor", label}, {"ranks", ranks}});
  return dump_line({{"type", "replicas"}, {"step", step}, {"mismatches", found}});
}

std::string stragglers_line(i64 step, const StragglerReport& report) {
  Object line{{"type", "stragglers"}, {"step", step}, {"steps", report.steps}};
  line["sections"] = array_of(report.sections, [](const auto& section) {
    Json item = Object{{"name", section.name}, {"waits", section.waits}};
    item.update(spread_of(section.seconds));
    if (section.throughput) item["throughput"] = spread_of(*section.throughput);
    return item;
  });
  const auto rounded = [](double seconds) { return real(seconds, 4); };
  line["compute"] = array_of(report.compute, rounded);
  line["waiting"] = array_of(report.waiting, rounded);
  line["slow"] = array_of(report.slow, [](const SlowRank& slow) {
    return Object{{"rank", slow.rank},
                  {"section", slow.section},
                  {"ratio", real(slow.ratio, 4)},
                  {"reports", slow.reports}};
  });
  return dump_line(std::move(line));
}

std::string text_line(std::string_view type, i64 step, std::string_view text) {
  return dump_line({{"type", type}, {"step", step}, {"text", text}});
}

}  // namespace halfstep::monitor
