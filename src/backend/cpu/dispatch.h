// Picks the kernels for this processor.
#pragma once

#include <vector>

#include "backend/cpu/kernels.h"

namespace halfstep::cpu {

/// Fastest first.
std::vector<const Kernels*> available_kernels();

/// Those that HALFSTEP_ISA names, or else the fastest. Throws ArgumentError if it names others.
const Kernels& chosen_kernels();

/// Whether the update should prefetch into the first-level cache. That gains 7 % on Zen 5, while
/// Zen 4 needs the second level to reach the memory limit.
bool prefers_near_prefetch();

}  // namespace halfstep::cpu
