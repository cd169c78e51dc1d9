// Range checks of the options. Each throws ArgumentError, naming the one at fault.
#pragma once

#include <halfstep/options.h>

namespace halfstep {

void validate(const Options& options);
void validate(const StepOptions& options);

}  // namespace halfstep
