// A run's counters and a group's settings, as a manifest stores them.
#pragma once

#include <halfstep/checkpoint.h>

#include "checkpoint/json.h"
#include "math/rule_table.h"

namespace halfstep::checkpoint {

/// Calls `take(key, value)` for each setting of the group, and for the other fields of
/// Hyperparameters. A value is a bool, a double or a vector of them. An unknown rule has none.
template <class Take>
void for_each_setting(const SavedGroup& group, const Take& take) {
  const math::RuleInfo* rule = math::find_rule(group.rule);
  if (rule == nullptr) return;
  for (const math::SettingKey& key : math::keys_of(*rule, true)) {
    std::vector<double> values;
    values.reserve(key.settings.size());
    for (const auto* setting : key.settings)
      values.push_back(value_of(*setting, group.hyperparameters));
    key.is_list()   ? take(key.name, values)
    : key.is_flag() ? take(key.name, values[0] != 0)
                    : take(key.name, values[0]);
  }
}

Json json_of(const RunState& run);
Json json_of(const SavedGroup& group);
RunState run_of(const Field& field);
/// A group of an unknown rule keeps the default settings.
SavedGroup group_of(const Field& field, const std::string& rule);
/// The group's rule, or one of its settings, if this release does not know it. Else empty.
std::string unknown_in(const Field& field, const SavedGroup& group);

}  // namespace halfstep::checkpoint
