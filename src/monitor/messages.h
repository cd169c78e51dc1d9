// A step's findings as text: messages for people, and lines for the run log.
#pragma once

#include <halfstep/report.h>
#include <halfstep/stragglers.h>

#include <functional>
#include <span>
#include <string>
#include <utility>

#include "core/portable.h"
#include "core/text.h"
#include "math/tensor_stats.h"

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

// The lines of the run log. docs/reference/health.md describes them.

/// The tensor stats of all ranks' parts, summed by name.
struct TensorTable {
  std::span<const std::string> names;
  std::span<const math::TensorStats> tensor_stats;
  double unscale;
  bool has_weights;
  bool has_updates;
};

std::string start_line(i64 step, std::string_view rule, int ranks);
std::string step_line(const Report& report);
std::string tensors_line(i64 step, const TensorTable& table);
std::string values_line(i64 step, std::span<const std::pair<std::string, double>> values);
std::string replicas_line(i64 step, std::span<const Mismatch> mismatches);
std::string stragglers_line(i64 step, const StragglerReport& report);
/// `type` is "warning" or "error".
std::string text_line(std::string_view type, i64 step, std::string_view text);

}  // namespace halfstep::monitor
