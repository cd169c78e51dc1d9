// The lines of the run log. docs/health.md describes them.
#pragma once

#include <halfstep/report.h>
#include <halfstep/stragglers.h>

#include <span>
#include <string>
#include <utility>

#include "math/tensor_stats.h"

namespace halfstep::monitor {

/// The tensor stats of all ranks' shards, summed by name.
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
