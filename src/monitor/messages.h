// Messages that describe a step's findings.
#pragma once

#include <halfstep/report.h>

#include <functional>
#include <span>
#include <string>

#include "core/portable.h"
#include "core/text.h"

namespace halfstep::monitor {

inline constexpr std::size_t kMostNamed = 5;

/// Formats a list as "a, b, c, d, e and 7 more".
template <class Items, class Describe = std::identity>
std::string list_of(const Items& items, const Describe& describe = {}) {
  std::string text;
  std::size_t count = 0;
  for (const auto& item : items) {
    if (count++ < kMostNamed) text += cat(count == 1 ? "" : ", ", describe(item));
  }
  return count > kMostNamed ? cat(text, " and ", count - kMostNamed, " more") : text;
}

/// "rank 2", or "ranks 0, 3".
std::string ranks_text(std::span<const int> ranks);
std::string faults_text(std::span<const NonFinite> tensors, bool with_rank);
std::string skip_text(const Report& report, bool with_rank);
std::string mismatches_text(i64 step, std::span<const Mismatch> mismatches);

}  // namespace halfstep::monitor
