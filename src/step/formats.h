// What each format stores, and where it can be used.
#pragma once

#include "layout/entry.h"

namespace halfstep {

/// The dtype of the master weight or its remainder. Empty if neither is kept.
std::optional<DType> master_dtype(DType weight, const Format& format, const math::RuleInfo& rule);

/// Whether a step rounds anything of this parameter stochastically.
bool is_low_precision(const Entry& entry);
/// Throws ArgumentError if the entry's format does not suit its dtype or number of moments.
void check_format(const Entry& entry, std::size_t moments);

}  // namespace halfstep
