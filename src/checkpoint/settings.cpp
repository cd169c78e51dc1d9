#include "checkpoint/settings.h"

#include <set>

namespace halfstep::checkpoint {
namespace {

template <class T>
Json or_null(const std::optional<T>& value) {
  return value ? Json(*value) : Json();
}

std::optional<double> number_in(const Field& field, const std::string& key) {
  return field.has(key) ? std::optional(field[key].number()) : std::nullopt;
}

/// Whether a manifest has this setting even where it is 0 or false.
bool is_always_stored(std::string_view key) {
  return key == "lr" || key == "betas" || key == "eps" || key == "weight_decay" ||
         key == "maximize";
}

}  // namespace

Json json_of(const RunState& run) {
  Json json{{"steps", run.steps},
            {"hopeless_skips", run.hopeless_skips},
            {"loss_scale_override", or_null(run.loss_scale_override)},
            {"loss_scale", nullptr}};
  if (!run.recent_norms.empty()) json["recent_norms"] = run.recent_norms;
  if (run.spikes_in_a_row > 0) json["spikes_in_a_row"] = run.spikes_in_a_row;
  if (run.ema_steps > 0) json["ema_steps"] = run.ema_steps;
  if (run.seed) json["seed"] = to_hex(*run.seed);
  if (!run.loss_scale) return json;
  const LossScaleSettings& s = run.loss_scale->settings();
  const LossScaleState& state = run.loss_scale->state();
  json["loss_scale"] = {{"policy", to_string(s.policy)},
                        {"init_scale", or_null(s.init_scale)},
                        {"growth_factor", or_null(s.growth_factor)},
                        {"backoff_factor", or_null(s.backoff_factor)},
                        {"growth_interval", or_null(s.growth_interval)},
                        {"hysteresis", or_null(s.hysteresis)},
                        {"consecutive_hysteresis", s.consecutive_hysteresis},
                        {"min_scale", or_null(s.min_scale)},
                        {"max_scale", or_null(s.max_scale)},
                        {"raise_error_at_min_scale", or_null(s.raise_error_at_min_scale)},
                        {"scale", state.scale},
                        {"clean_steps", state.clean_steps},
                        {"hysteresis_left", state.hysteresis_left}};
  return json;
}

Json json_of(const SavedGroup& group) {
  Json json{
      {"index", group.index}, {"name", group.name}, {"notes", group.notes}, {"rule", group.rule}};
  for_each_setting(group, [&]<class T>(const std::string& key, const T& value) {
    if (is_always_stored(key) || value != T{}) json[key] = value;
  });
  return json;
}

RunState run_of(const Field& field) {
  constexpr i64 kAny = std::numeric_limits<i64>::max();
  RunState run{field["steps"].count(), field["hopeless_skips"].count(), std::nullopt,
               number_in(field, "loss_scale_override")};
  if (field.has("loss_scale")) {
    const Field s = field["loss_scale"];
    run.loss_scale.emplace(
        LossScaleSettings{scale_policy(shortened(s["policy"].text())), s["init_scale"].number(),
                          s["growth_factor"].number(), s["backoff_factor"].number(),
                          s["growth_interval"].count(kAny), s["hysteresis"].count(kAny),
                          s["consecutive_hysteresis"].flag(), number_in(s, "min_scale"),
                          number_in(s, "max_scale"), s["raise_error_at_min_scale"].flag()},
        LossScaleState{s["scale"].number(), s["clean_steps"].count(),
                       s["hysteresis_left"].count(kAny)});
  }
  if (field.has("recent_norms")) {
    for (const Field& norm : field["recent_norms"].items(kMostItems)) {
      run.recent_norms.push_back(norm.number());
    }
  }
  if (field.has("spikes_in_a_row")) run.spikes_in_a_row = field["spikes_in_a_row"].count();
  if (field.has("ema_steps")) run.ema_steps = field["ema_steps"].count();
  if (field.has("seed")) run.seed = field["seed"].hex();
  validate(run);
  return run;
}

SavedGroup group_of(const Field& field, const std::string& rule) {
  SavedGroup group{static_cast<std::size_t>(field["index"].count()),
                   field["name"].text(),
                   {},
                   field["notes"].text(),
                   rule};
  if (math::find_rule(rule) == nullptr) return group;
  for (const math::SettingKey& key : math::keys_of(math::rule_named(group.rule), true)) {
    if (!is_always_stored(key.name) && !field.has(key.name)) {
      set_value(*key.settings[0], group.hyperparameters, 0);
      continue;
    }
    const Field stored = field[key.name];
    const auto items = key.is_list() ? stored.items(key.settings.size()) : std::vector{stored};
    if (items.size() < key.settings.size())
      stored.fail(cat("must be ", key.settings.size(), " numbers"));
    for (std::size_t i = 0; i < items.size(); ++i) {
      const double value = key.is_flag() ? static_cast<double>(items[i].flag()) : items[i].number();
      set_value(*key.settings[i], group.hyperparameters, value);
    }
  }
  validate(group.hyperparameters, math::rule_named(rule));
  return group;
}

std::string unknown_in(const Field& field, const SavedGroup& group) {
  if (math::find_rule(group.rule) == nullptr) return cat("the rule '", shortened(group.rule), "'");
  std::set<std::string> known{"index", "name", "notes", "rule"};
  for_each_setting(group,
                   [&](const std::string& key, const auto& /*value*/) { known.insert(key); });
  for (const auto& item : field.json().items()) {
    if (!known.contains(item.key())) return cat("the setting '", shortened(item.key()), "'");
  }
  return {};
}

}  // namespace halfstep::checkpoint
