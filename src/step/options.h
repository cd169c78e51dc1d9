// What options and formats mean, and their checks. Each throws ArgumentError, naming the one at
// fault.
#pragma once

#include <halfstep/options.h>

#include "layout/entry.h"

namespace halfstep {

/// The number of threads for host work. An `asked` of 0 picks a default.
int threads_for(int asked);

void validate(const Options& options);
void validate(const StepOptions& options);

/// The dtype of the master weight or its remainder. Empty if neither is kept.
std::optional<DType> master_dtype(DType weight, const Format& format, const math::RuleInfo& rule);

/// Whether a step rounds anything of this parameter stochastically.
bool is_low_precision(const Entry& entry);
/// Throws ArgumentError if the entry's format does not suit its dtype or number of moments.
void check_format(const Entry& entry, std::size_t moments);

}  // namespace halfstep
