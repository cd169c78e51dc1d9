#include "step/plan.h"

#include <algorithm>

#include "core/text.h"
#include "step/options.h"

namespace halfstep {
namespace {

/// Leaves the segment to later passes, by the formula that changes nothing.
void defer(Segment& segment) {
  segment.formula = math::kExternalFormula;
  segment.low_precision = false;
  segment.deferred = true;
}

}  // namespace

Segment segment_of(const Entry& entry, std::vector<StridedLayout>& layouts) {
  Segment segment{.begin = entry.range().begin,
                  .count = entry.range().size(),
                  .weight = operand_of(entry.weight, entry.order, entry.name, layouts),
                  .group = entry.group,
                  .counted = entry.counted,
                  .formula = static_cast<std::uint8_t>(entry.formula->number)};
  if (const auto& state = entry.state) {
    segment.extra = state->master ? state->master->data : nullptr;
    segment.whole_master = state->master && state->master->dtype == DType::float32;
    std::ranges::transform(state->moments, segment.moments, &Tensor::data);
    std::ranges::transform(state->scales, segment.scales, &Tensor::data);
    segment.low_precision = is_low_precision(entry);
    segment.format = entry.format.moments;
    segment.key = entry.key;
    segment.average = state->average ? state->average->data : nullptr;
    segment.step = static_cast<double*>(state->step.data);
  }
  return segment;
}

Operand gradient_of(const Entry& entry, std::vector<StridedLayout>& layouts) {
  if (entry.shard) return entry.mean;
  if (!entry.gradient) return {};
  Operand gradient = operand_of(*entry.gradient, entry.order, entry.name, layouts);
  gradient.on_host = entry.gradient->device != entry.weight.device;
  return gradient;
}

void check_steppable(const Parameters& parameters) {
  std::vector<const TensorView*> weights;
  std::vector<std::string_view> names;
  for (const Entry& entry : parameters.entries()) {
    const TensorView& weight = entry.weight;
    if (!(entry.gradient || entry.stepped()) || weight.elements() == 0) continue;
    if (entry.gradient) strided_layout(*entry.gradient, entry.order, entry.name);
    strided_layout(weight, entry.order, entry.name);
    weights.push_back(&weight);
    names.emplace_back(entry.name);
  }
  if (const auto shared = find_shared_memory(weights, weights.size())) {
    throw StepError(cat("Parameters '", names[shared->first], "' and '", names[shared->second],
                        "' share memory, and each has a gradient of its own. To tie weights, ",
                        "use one parameter in both places."));
  }
}

void Plan::refresh(Parameters& parameters) {
  if (parameters.needs_plan()) {
    std::vector<Segment> segments;
    std::vector<StridedLayout> layouts;
    std::vector<Operand> gradients;
    std::vector<std::size_t> unsharded;
    for (const Entry& entry : parameters.entries()) {
      if (entry.gradient && !entry.shard) unsharded.push_back(segments.size());
      segments.push_back(entry.state ? segment_of(entry, layouts) : Segment{.group = entry.group});
      if (entry.rule->update.matrices) defer(segments.back());
      gradients.push_back(gradient_of(entry, layouts));
    }
    // Gradients that come and go leave the back end's tables as they are.
    if (segments != segments_ || layouts != layouts_) ++revision_;
    segments_ = std::move(segments);
    layouts_ = std::move(layouts);
    gradients_ = std::move(gradients);
    unsharded_ = std::move(unsharded);
    parameters.mark_planned();
  }
  for (const std::size_t i : unsharded_) gradients_[i].data = parameters.gradient_addresses()[i];
}

Work Plan::work() const {
  return {.group_settings = {},
          .segments = segments_,
          .layouts = layouts_,
          .revision = revision_,
          .gradients = gradients_,
          .header = {.has_gradients = std::ranges::any_of(gradients_, &Operand::present)}};
}

std::size_t Plan::bytes() const {
  return std::span(segments_).size_bytes() + std::span(layouts_).size_bytes() +
         std::span(gradients_).size_bytes();
}

}  // namespace halfstep
