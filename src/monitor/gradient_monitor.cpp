#include "monitor/gradient_monitor.h"

#include <algorithm>
#include <cmath>

#include "monitor/underflow.h"

namespace halfstep {

bool GradientMonitor::wants_stats(const Parameters& parameters, const Options& options,
                                  bool scaled) {
  // Tensor stats read the gradients once more, which costs about an eighth of a step.
  const i64 period = options.skip_spikes ? 32 : 128;
  if (++calls_ % period != 0 && has_stats_) return false;
  const auto at_risk = [scaled](const Entry& e) { return monitor::may_underflow(e, scaled); };
  if (options.skip_spikes || std::ranges::any_of(parameters.entries(), at_risk)) return true;
  has_stats_ = true;
  return false;
}

void GradientMonitor::forget() {
  has_stats_ = false;
  usual_.clear();
}

GradientMonitor::Findings GradientMonitor::read(const StepRecord& record,
                                                const Parameters& parameters,
                                                const ParallelContext& parallel) {
  const math::Decision& decision = record.decision;
  const auto& tensor_stats = record.tensor_stats;
  const auto norm_at = [&](std::size_t i) {
    return std::sqrt(tensor_stats[i].gradient_squares) * decision.unscale;
  };
  Findings found;
  if (tensor_stats.empty()) return found;
  usual_.resize(tensor_stats.size(), -1);
  if (decision.verdict == math::Verdict::spike) {
    for (std::size_t i = 0; i < tensor_stats.size(); ++i) {
      if (!parameters.at(i).counted || tensor_stats[i].elements == 0) continue;
      found.parts.push_back({parallel.name_of(parameters, i), norm_at(i)});
      if (usual_[i] >= 0) found.parts.back().usual = usual_[i];
    }
  } else if (decision.verdict == math::Verdict::update) {
    has_stats_ = true;
    for (std::size_t i = 0; i < tensor_stats.size(); ++i) {
      if (tensor_stats[i].elements > 0) usual_[i] = norm_at(i);
    }
    if (decision.loss_scale >= warned_at_) return found;
    const auto text =
        monitor::find_underflow(parameters.entries(), tensor_stats, decision.loss_scale);
    if (text.empty()) return found;
    warned_at_ = decision.loss_scale;
    found.warning = cat("Step ", decision.control.steps, ": ", text);
  }
  return found;
}

std::vector<NonFinite> find_bad_weights(const Parameters& parameters, DeviceContext& device,
                                        int rank) {
  DeviceContext::Sample sample;
  std::vector<const Entry*> looked_at;
  for (const Entry& e : parameters.entries()) {
    if (!e.stepped()) continue;  // The weight's memory may be gone.
    sample.add(operand_of(e.weight, e.order, e.name, sample.layouts), {0, e.weight.elements()},
               looked_at.size());
    looked_at.push_back(&e);
  }
  const auto totals = device.measure(sample, math::kInfinity, 0);
  const u64 infinity = math::magnitude_bits(math::kInfinity);
  std::vector<NonFinite> bad;
  for (std::size_t i = 0; i < totals.size(); ++i) {
    const u64 largest = totals[i].largest_seen;
    if (largest >= infinity) bad.push_back({looked_at[i]->name, rank, largest > infinity ? 1 : 0});
  }
  return bad;
}

}  // namespace halfstep
