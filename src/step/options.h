// Range checks of the options. Each throws ArgumentError, naming the one at fault.
#pragma once

#include <halfstep/options.h>

namespace halfstep {

/// The threads for work on the host. 0 chooses.
int threads_for(int asked);

void validate(const Options& options);
void validate(const StepOptions& options);

}  // namespace halfstep
