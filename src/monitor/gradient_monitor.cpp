#include "monitor/gradient_monitor.h"

#include <algorithm>
#include <cmath>

#include "core/text.h"
#include "monitor/messages.h"

namespace halfstep {
namespace {

// A zero may be genuine, as in an embedding's unused rows. Faint elements show that magnitudes
// reach float16's lower limit, and so that many zeros are underflow.
constexpr double kFaintShare = 0.25;
// Some gradients are nothing but rounding, such as that of attention's key bias.
constexpr double kShareOfModel = 0.01;

/// Whether the gradient may have passed through float16. Under autocast only a loss scale tells.
bool may_underflow(const Entry& entry, bool scaled) {
  return entry.weight.dtype == DType::float16 || (scaled && entry.weight.dtype == DType::float32);
}

/// A warning if float16 gradients are too small for the loss scale, or else an empty string.
std::string find_underflow(std::span<const Entry> entries,
                           std::span<const math::TensorStats> tensor_stats, double loss_scale) {
  double elements = 0;
  double zeros = 0;
  double affected = 0;
  std::vector<std::string> named;
  for (std::size_t i = 0; i < entries.size(); ++i) {
    if (!may_underflow(entries[i], loss_scale != 1)) continue;
    const math::TensorStats& s = tensor_stats[i];
    elements += s.elements;
    zeros += s.zeros;
    if (s.faint == 0 || s.faint < kFaintShare * (s.elements - s.zeros)) continue;
    affected += s.elements;
    const auto percent = std::lround(100 * (s.zeros + s.faint) / s.elements);
    named.push_back(cat("'", printable(entries[i].name), "' (", percent, " %)"));
  }
  const std::string start = cat("at a loss scale of ", loss_scale, ", float16 gradients underflow");
  const char* advice = " Use a dynamic or higher loss scale, or bfloat16.";
  if (elements > 0 && zeros == elements)
    return cat(start, ", or the loss is flat: all are zero.", advice);
  if (affected == 0 || affected < kShareOfModel * elements) return {};
  return cat(start,
             ". These have many elements that are zero or nearly so: ", monitor::list_of(named),
             ".", advice);
}

}  // namespace

bool GradientMonitor::wants_stats(const Parameters& parameters, const Options& options,
                                  bool scaled) {
  // Tensor stats read the gradients once more, which costs about an eighth of a step.
  const i64 period = options.skip_spikes ? 32 : 128;
  if (++calls_ % period != 0 && has_stats_) return false;
  const auto at_risk = [scaled](const Entry& e) { return may_underflow(e, scaled); };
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
    const auto text = find_underflow(parameters.entries(), tensor_stats, decision.loss_scale);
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
