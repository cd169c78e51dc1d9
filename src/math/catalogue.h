// What the host needs to know of rules and their formulas.
#pragma once

#include <halfstep/options.h>

#include <span>
#include <string_view>

namespace halfstep::math {

/// Throws ArgumentError for an unknown rule.
int formula_for(std::string_view rule, const Hyperparameters& hyperparameters);
std::span<const char* const> moments_of(int formula);
/// The longest such list among the rule's formulas. Throws ArgumentError for an unknown rule.
std::span<const char* const> moments_of(std::string_view rule);
bool is_square(std::string_view rule, std::size_t moment);

}  // namespace halfstep::math
