// The rules' tables at run time. Validation, the ranks' comparison, manifests, the bindings and the
// program all loop over them.
#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "math/rule.h"

namespace halfstep::math {

/// The rule name of an optimizer whose groups have different rules.
inline constexpr const char* kMixedRules = "mixed";

struct FormulaInfo {
  int number;  ///< The index in `Formulas`.
  std::size_t moments;
  bool can_be_low_precision;
  bool (*suits)(const Settings&);
};

struct RuleInfo {
  std::string name;
  std::span<const Setting> settings;
  std::span<const StateSlot> state;  ///< All the state that any of the formulas keeps.
  std::size_t least_moments;         ///< The number of moments that every formula keeps.
  UpdateTraits update;
  const char* (*objection)(const Settings&);
  void (*progress)(Settings&);
  std::vector<FormulaInfo> formulas{};

  [[nodiscard]] Settings values(const Hyperparameters& given) const;
  /// `given` after a step that was taken with the learning rate `lr`.
  [[nodiscard]] Hyperparameters progressed(Hyperparameters given, double lr) const;
  [[nodiscard]] const FormulaInfo& formula(const Settings& values) const;
  [[nodiscard]] bool is_square(std::size_t moment) const {
    return state[moment].quantise == Quantise::as_square;
  }
  /// Formats as "lr 0.1, weight_decay 0, momentum 0.9, nesterov", from setting `first` on.
  [[nodiscard]] std::string describe(const Hyperparameters& given, std::size_t first = 0) const;
};

std::span<const RuleInfo> rules();
/// Null for an unknown name.
const RuleInfo* find_rule(std::string_view name);
/// Throws ArgumentError for an unknown name.
const RuleInfo& rule_named(std::string_view name);

/// Throws ArgumentError unless a group of the rule `own` can have these.
void validate(const Hyperparameters& hyperparameters, const RuleInfo& own);

double value_of(const Setting& setting, const Hyperparameters& from);
void set_value(const Setting& setting, Hyperparameters& in, double value);

/// The settings that a parameter group or a manifest stores under one key.
struct SettingKey {
  std::string name;
  std::vector<const Setting*> settings;  ///< Several only for "betas".

  [[nodiscard]] bool is_list() const { return settings[0]->values == Values::beta; }
  [[nodiscard]] bool is_flag() const { return settings[0]->values == Values::flag; }
};

/// The keys of the rule's settings. `with_all_fields` adds the other fields of Hyperparameters.
std::vector<SettingKey> keys_of(const RuleInfo& rule, bool with_all_fields);

/// The name of the rule that all these groups share, or else kMixedRules.
template <class Groups, class Name>
std::string common_rule(const Groups& groups, const Name& name_of) {
  std::string common;
  for (const auto& group : groups) {
    common = common.empty() || common == name_of(group) ? name_of(group) : kMixedRules;
  }
  return common;
}

}  // namespace halfstep::math
