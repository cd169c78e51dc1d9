#include <algorithm>

#include "bindings.h"
#include "core/text.h"

namespace halfstep::python {
namespace {

const std::vector<math::SettingKey>& keys_of(const math::RuleInfo& rule) {
  static const auto kAll = [] {
    std::vector<std::vector<math::SettingKey>> all;
    for (const math::RuleInfo& one : math::rules()) all.push_back(math::keys_of(one, false));
    return all;
  }();
  return kAll[&rule - math::rules().data()];
}

bool is_on(nb::handle value) { return value.is_valid() && nb::bool_(value).is(Py_True); }

}  // namespace

Hyperparameters read_settings(const math::RuleInfo& rule, nb::handle group,
                              std::optional<std::size_t> index, nb::handle number,
                              std::optional<double> lr) {
  const auto get = [&](const char* key) {
    return nb::borrow(PyDict_GetItemString(group.ptr(), key));
  };
  const auto where = [&] { return index ? cat("In parameter group ", *index, ": ") : ""; };
  Hyperparameters read{.lr = 0, .beta1 = 0, .beta2 = 0, .eps = 0, .weight_decay = 0};
  const auto take = [&](const math::Setting& setting, nb::handle value, int item = -1) {
    if (PyFloat_CheckExact(value.ptr()))
      return set_value(setting, read, PyFloat_AsDouble(value.ptr()));
    const std::string name = item < 0 ? setting.name : cat("betas[", item, "]");
    set_value(setting, read, nb::cast<double>(number(where(), name, value)));
  };
  try {
    require(!rule.update.fused || !is_on(get("differentiable")),
            "differentiable=True is not supported.");
    for (const math::SettingKey& key : keys_of(rule)) {
      const math::Setting& first = *key.settings[0];
      const nb::object value = get(first.opposite != nullptr ? first.opposite : key.name.c_str());
      if (!rule.update.fused) {
        const bool is_plain =
            value && (PyFloat_CheckExact(value.ptr()) || PyLong_CheckExact(value.ptr()));
        if (is_plain && !key.is_flag()) take(first, value);
      } else if (key.is_flag()) {
        set_value(first, read, value && is_on(value) == (first.opposite == nullptr) ? 1 : 0);
      } else if (!value) {
        throw ArgumentError(cat("The group lacks '", key.name, "'."));
      } else if (key.is_list()) {
        const std::size_t count = key.settings.size();
        const bool is_list = PySequence_Check(value.ptr()) != 0 && !nb::hasattr(value, "shape");
        if (!is_list || nb::len(value) != count) {
          throw ArgumentError(cat("betas must be ", count == 2 ? "two" : cat(count),
                                  " numbers, not ", nb::repr(value).c_str(), "."));
        }
        for (int i = 0; i < static_cast<int>(count); ++i) take(*key.settings[i], value[i], i);
      } else if (first.values == math::Values::size_or_none && value.is_none()) {
        set_value(first, read, 0);
      } else if (lr && key.name == "lr") {
        read.lr = *lr;
      } else {
        take(first, value);
      }
    }
    validate(read, rule);
  } catch (const ArgumentError& error) {
    throw ArgumentError(where() + error.what());
  }
  return read;
}

nb::dict as_group(const math::RuleInfo& rule, const Hyperparameters& hyperparameters) {
  nb::dict group;
  if (!rule.update.fused) return group;
  for (const math::SettingKey& key : keys_of(rule)) {
    const math::Setting& first = *key.settings[0];
    const double value = value_of(first, hyperparameters);
    // torch's groups lack this key, and DCP needs the same keys on both sides.
    if (value == 0 && first.flag == math::kCautiousDecay.flag) continue;
    if (key.is_list()) {
      nb::list values;
      for (const auto* setting : key.settings) values.append(value_of(*setting, hyperparameters));
      group[key.name.c_str()] = nb::tuple(values);
    } else if (key.is_flag()) {
      group[first.opposite != nullptr ? first.opposite : first.name] =
          (value != 0) == (first.opposite == nullptr);
    } else {
      group[first.name] = first.values == math::Values::size_or_none && value == 0
                              ? nb::object(nb::none())
                              : nb::float_(value);
    }
  }
  return group;
}

void bind_rules(nb::module_& module) {
  using math::RuleInfo;
  const nb::class_<Hyperparameters> opaque(module, "Hyperparameters");
  nb::class_<RuleInfo>(module, "Rule")
      .def_ro("name", &RuleInfo::name)
      .def_prop_ro("is_fused", [](const RuleInfo& rule) { return rule.update.fused; })
      .def_prop_ro("has_matrices", [](const RuleInfo& rule) { return rule.update.matrices; })
      .def_prop_ro("may_be_cautious",
                   [](const RuleInfo& rule) {
                     return std::ranges::count(rule.settings, math::kCautiousDecay.flag,
                                               &math::Setting::flag) > 0;
                   })
      .def_ro("least_moments", &RuleInfo::least_moments,
              "How many of `moments` every setting keeps.")
      .def_prop_ro("moments",
                   [](const RuleInfo& rule) {
                     std::vector<std::string> names;
                     for (const math::StateSlot& slot : rule.state) names.emplace_back(slot.name);
                     return names;
                   })
      .def_prop_ro("defaults",
                   [](const RuleInfo& rule) {
                     Hyperparameters defaults;
                     for (const math::Setting& setting : rule.settings)
                       set_value(setting, defaults, setting.fallback);
                     return as_group(rule, defaults);
                   })
      .def(
          "read",
          [](const RuleInfo& rule, const nb::dict& group, nb::handle number,
             std::optional<std::size_t> index) {
            return read_settings(rule, group, index, number);
          },
          "group"_a, "number"_a, "index"_a = nb::none());
  module.def("rule_named", &math::rule_named, nb::rv_policy::reference);
  module.def("rule_names", [] {
    std::vector<std::string> names;
    for (const RuleInfo& rule : math::rules()) names.push_back(rule.name);
    return names;
  });
}

}  // namespace halfstep::python
