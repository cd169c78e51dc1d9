// Picks the kernels for this processor.
#pragma once

#include <vector>

#include "backend/cpu/kernels.h"

namespace halfstep::cpu {

/// The kernel sets that this processor can run, fastest first.
std::vector<const Kernels*> available_kernels();

/// The set that HALFSTEP_ISA names, or else the fastest. Throws ArgumentError if it is unavailable.
const Kernels& chosen_kernels();

/// Whether the update should prefetch into the first-level cache. That gains 7 % on Zen 5, while
/// Zen 4 needs the second level to reach full memory bandwidth.
bool prefers_near_prefetch();

}  // namespace halfstep::cpu
