// A rule's settings, between torch's parameter groups and Hyperparameters.
#pragma once

#include <optional>

#include "host.h"
#include "math/rule_table.h"

namespace halfstep::python {

/// Throws ArgumentError. `number(prefix, name, value)` converts non-floats, and `lr` stands in for
/// the group's. From a wrapped optimizer's group, only plain numbers are read.
Hyperparameters read_settings(const math::RuleInfo& rule, nb::handle group,
                              std::optional<std::size_t> index, nb::handle number,
                              std::optional<double> lr = std::nullopt);
/// The hyperparameters as the entries of a torch parameter group.
nb::dict as_group(const math::RuleInfo& rule, const Hyperparameters& hyperparameters);

}  // namespace halfstep::python
