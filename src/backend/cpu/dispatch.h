// Picks the kernels for this processor.
#pragma once

#include <vector>

#include "backend/cpu/kernels.h"

namespace halfstep::cpu {

/// Fastest first.
std::vector<const Kernels*> available_kernels();

/// Those that HALFSTEP_ISA names, or else the fastest. Throws ArgumentError if it names others.
const Kernels& chosen_kernels();

}  // namespace halfstep::cpu
