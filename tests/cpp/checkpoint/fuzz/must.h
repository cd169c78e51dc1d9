#pragma once

#include <cstdlib>

/// libFuzzer reports the stack, and keeps the input.
inline void must(bool holds) {
  if (!holds) std::abort();
}
