#include "math/rule_table.h"

#include <algorithm>

#include "core/text.h"
#include "math/formulas.h"
#include "math/master.h"

namespace halfstep {
namespace math {
namespace {

constexpr std::size_t kCommonSettings = 3;

bool is_field(const Setting& setting) {
  return setting.number != nullptr || setting.flag != nullptr;
}

// The messages start as torch's do.
void check_range(const Setting& setting, double value, int beta) {
  const auto title = [&] {
    return setting.title != nullptr ? setting.title : cat(setting.name, " value");
  };
  if (setting.values == Values::beta) {
    require(value >= 0 && value < 1, "Invalid beta parameter at index ", beta, ": ", value,
            value == 1 ? ".0" : "", ". betas[", beta, "] (", setting.name,
            ") must be at least 0 and under 1.");
  }
  const bool is_size = setting.values == Values::size || setting.values == Values::size_or_none;
  if (value >= 0 && value <= (is_size ? kLargestFloat : 1)) return;
  throw ArgumentError(cat("Invalid ", title(), ": ", value, ". ", setting.name, " must be ",
                          is_size ? "finite and at least 0." : "between 0 and 1."));
}

}  // namespace

std::span<const RuleInfo> rules() {
  static const auto kAll = [] {
    std::vector<RuleInfo> all;
    Formulas::for_each([&]<class F>(F, int number) {
      static_assert(std::size(F::kSettings) <= kCommonSettings + Settings::kMostOwn);
      constexpr std::size_t kMoments = F::kMoments;
      if (all.empty() || all.back().name != F::kRule) {
        const std::span state(F::kState, F::kUpdate.fused ? std::size(F::kState) : 0);
        all.push_back(
            {F::kRule, F::kSettings, state, kMoments, F::kUpdate, &F::objection, &F::progress});
      }
      RuleInfo& rule = all.back();
      rule.least_moments = std::min(rule.least_moments, kMoments);
      rule.formulas.push_back({number, kMoments, kCanBeLowPrecision<F>, &F::suits});
    });
    return all;
  }();
  return kAll;
}

const RuleInfo* find_rule(std::string_view name) {
  const auto all = rules();
  const auto found = std::ranges::find(all, name, &RuleInfo::name);
  return found == all.end() ? nullptr : &*found;
}

const RuleInfo& rule_named(std::string_view name) {
  if (const RuleInfo* found = find_rule(name)) return *found;
  std::string known;
  for (const RuleInfo& rule : rules()) known += cat(known.empty() ? "" : ", ", rule.name);
  throw ArgumentError(cat("There is no rule '", name.substr(0, 40), "'. There are: ", known, "."));
}

double value_of(const Setting& setting, const Hyperparameters& from) {
  if (setting.number != nullptr) return from.*setting.number;
  if (setting.flag != nullptr) return from.*setting.flag ? 1 : 0;
  const auto found = std::ranges::find(from.named, setting.name, &NamedSetting::name);
  return found == from.named.end() ? setting.fallback : found->value;
}

void set_value(const Setting& setting, Hyperparameters& in, double value) {
  if (setting.number != nullptr) in.*setting.number = value;
  if (setting.flag != nullptr) in.*setting.flag = value != 0;
  if (is_field(setting)) return;
  const auto found = std::ranges::find(in.named, setting.name, &NamedSetting::name);
  (found == in.named.end() ? in.named.emplace_back() : *found) = {setting.name, value};
}

Settings RuleInfo::values(const Hyperparameters& given) const {
  Settings found{given.lr, given.weight_decay, given.maximize ? 1.0 : 0.0};
  std::ranges::transform(settings.subspan(kCommonSettings), found.own,
                         [&](const Setting& setting) { return value_of(setting, given); });
  return found;
}

Hyperparameters RuleInfo::progressed(Hyperparameters given, double lr) const {
  Settings after = values(given);
  after.lr = lr;
  progress(after);
  for (std::size_t i = kCommonSettings; i < settings.size(); ++i) {
    set_value(settings[i], given, after.own[i - kCommonSettings]);
  }
  return given;
}

const FormulaInfo& RuleInfo::formula(const Settings& values) const {
  return *std::ranges::find_if(formulas, [&](const FormulaInfo& f) { return f.suits(values); });
}

std::string RuleInfo::describe(const Hyperparameters& given, std::size_t first) const {
  std::string text;
  for (const Setting& setting : settings.subspan(first)) {
    const double value = value_of(setting, given);
    const bool is_flag = setting.values == Values::flag;
    if (is_flag && value == 0) continue;
    text += cat(text.empty() ? "" : ", ", setting.name, is_flag ? "" : cat(" ", value));
  }
  return text;
}

std::vector<SettingKey> keys_of(const RuleInfo& rule, bool with_all_fields) {
  std::vector<SettingKey> keys;
  const auto add = [&](const Setting& setting) {
    const std::string name = setting.values == Values::beta ? "betas" : setting.name;
    auto key = std::ranges::find(keys, name, &SettingKey::name);
    if (key == keys.end()) key = keys.insert(key, {name, {}});
    const auto is_same = [&](const Setting* other) {
      return std::string_view(other->name) == setting.name;
    };
    if (std::ranges::none_of(key->settings, is_same)) key->settings.push_back(&setting);
  };
  std::ranges::for_each(rule.settings, add);
  for (const RuleInfo& other : rules()) {
    for (const Setting& setting : other.settings) {
      if (with_all_fields && is_field(setting)) add(setting);
    }
  }
  return keys;
}

}  // namespace math

void validate(const Hyperparameters& hyperparameters) {
  math::validate(hyperparameters, math::rules().front());
}

void math::validate(const Hyperparameters& hyperparameters, const RuleInfo& own) {
  for (const math::RuleInfo& rule : math::rules()) {
    int betas = 0;
    for (const math::Setting& setting : rule.settings) {
      math::check_range(setting, math::value_of(setting, hyperparameters), betas);
      betas += setting.values == math::Values::beta ? 1 : 0;
    }
    // SGD and Muon give the same fields other meanings.
    if (rule.update.matrices != own.update.matrices) continue;
    if (const char* objection = rule.objection(rule.values(hyperparameters))) {
      throw ArgumentError(cat(objection, ", not ", rule.describe(hyperparameters), "."));
    }
  }
  for (const auto& [name, value] : hyperparameters.named) {
    const auto has_it = [&name = name](const math::RuleInfo& rule) {
      return std::ranges::any_of(rule.settings, [&](const math::Setting& setting) {
        return setting.name == name && !math::is_field(setting);
      });
    };
    require(std::ranges::any_of(math::rules(), has_it), "No rule takes a setting by the name '",
            shortened(name), "'.");
    require(std::ranges::count(hyperparameters.named, name, &NamedSetting::name) == 1,
            "The setting '", name, "' is given twice.");
  }
}

std::vector<std::string> moment_names(const std::string& rule, const Hyperparameters& settings) {
  const math::RuleInfo& info = math::rule_named(rule);
  const auto slots = info.state.first(info.formula(info.values(settings)).moments);
  std::vector<std::string> names(slots.size());
  std::ranges::transform(slots, names.begin(), &math::StateSlot::name);
  return names;
}

}  // namespace halfstep
