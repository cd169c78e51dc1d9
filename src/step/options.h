// Range checks of the options. Each throws ArgumentError, naming the one at fault.
#pragma once

#include <halfstep/options.h>

namespace halfstep {

/// The number of threads for host work. An `asked` of 0 picks a default.
int threads_for(int asked);

void validate(const Options& options);
void validate(const StepOptions& options);

}  // namespace halfstep
