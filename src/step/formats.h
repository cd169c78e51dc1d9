// What each format stores, and where it can be used.
#pragma once

#include "layout/entry.h"

namespace halfstep {

/// The type of what a weight lacks of its master, if that is kept.
std::optional<DType> master_dtype(DType weight, const Format& format, const math::RuleInfo& rule);

/// Whether a step rounds anything of this parameter stochastically.
bool is_low_precision(const Entry& entry);
/// Throws ArgumentError if its format does not go with its type, or with so many moments.
void check_format(const Entry& entry, std::size_t moments);

}  // namespace halfstep
