#include "monitor/messages.h"

#include <array>

#include "core/text.h"

namespace halfstep {

std::string to_string(SkipReason reason) {
  constexpr std::array kNames{"none", "non_finite", "spike"};
  return kNames.at(static_cast<std::size_t>(reason));
}

namespace monitor {

std::string ranks_text(std::span<const int> ranks) {
  return cat(ranks.size() == 1 ? "rank " : "ranks ", list_of(ranks));
}

std::string faults_text(std::span<const NonFinite> tensors, bool with_rank) {
  if (tensors.empty()) return "an overflow that the caller's loss scaler found";
  const auto describe = [with_rank](const NonFinite& tensor) {
    std::string counts;
    const auto add = [&counts](i64 count, const char* what) {
      if (count > 0) counts += cat(counts.empty() ? "" : ", ", count, " ", what);
    };
    add(tensor.nans, "NaN");
    add(tensor.infs, "inf");
    add(tensor.too_large, "too large to square");
    return cat("'", printable(tensor.name), with_rank ? cat("' on rank ", tensor.rank) : "'", " (",
               counts, ")");
  };
  return cat("non-finite gradients in ", list_of(tensors, describe));
}

std::string skip_text(const Report& report, bool with_rank) {
  const std::string start = cat("Step ", report.step, " skipped: ");
  if (report.reason != SkipReason::spike) {
    return cat(start, faults_text(report.non_finite, with_rank), ".");
  }
  const auto describe = [](const Growth& tensor) {
    return cat("'", printable(tensor.name), "' (",
               tensor.usual ? cat(roughly(*tensor.usual), " to ") : "", roughly(tensor.norm), ")");
  };
  return cat(start, "its gradient norm of ", roughly(report.grad_norm),
             " is a spike, over the limit of ", roughly(report.spike_limit.value_or(0)),
             ". These grew most: ", list_of(report.grown, describe), ".");
}

std::string mismatches_text(i64 step, std::span<const Mismatch> mismatches) {
  const auto describe = [](const Mismatch& found) {
    return cat("the ", printable(found.label), " of '", printable(found.name), "' on ",
               ranks_text(found.ranks));
  };
  return cat("After step ", step, ", replicas differ: ", list_of(mismatches, describe), ".");
}

}  // namespace monitor
}  // namespace halfstep
