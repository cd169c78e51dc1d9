// Range checks of the options. Each throws ArgumentError, naming the one at fault.
#pragma once

#include <halfstep/options.h>

namespace halfstep {

inline bool is_external(const std::string& rule) { return rule == "external"; }

void validate(const Options& options);
void validate(const StepOptions& options);

}  // namespace halfstep
