// Keeps results independent of the caller's rounding mode, flush-to-zero flags and traps.
#pragma once

#include <cfenv>

namespace halfstep {

/// Puts this thread in the default floating-point mode for its lifetime.
class DefaultFloatMode {
 public:
  DefaultFloatMode() {
    std::fegetenv(&callers_);
    std::fesetenv(FE_DFL_ENV);
  }
  ~DefaultFloatMode() { std::fesetenv(&callers_); }
  DefaultFloatMode(const DefaultFloatMode&) = delete;
  DefaultFloatMode& operator=(const DefaultFloatMode&) = delete;

 private:
  std::fenv_t callers_{};
};

}  // namespace halfstep
