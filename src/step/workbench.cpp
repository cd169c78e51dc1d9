#include "step/workbench.h"

#include "step/plan.h"

namespace halfstep {

Tools& Workbench::tools() {
  if (!tools_) tools_ = make_tools(device_, allocator_);
  tools_->set_stream(stream_);
  return *tools_;
}

std::vector<math::Totals> Workbench::measure_each(const Parameters& parameters, double norm_type,
                                                  int threads) {
  const auto entries = parameters.entries();
  std::vector<math::Totals> totals(entries.size());
  if (entries.empty()) return totals;
  // The step's own measure pass, with each parameter as a group.
  std::vector<Segment> segments;
  std::vector<Operand> gradients;
  std::vector<Walk> walks;
  for (const Entry& entry : entries) {
    segments.push_back({.begin = entry.range().begin,
                        .count = entry.range().size(),
                        .group = static_cast<i32>(segments.size())});
    gradients.push_back(gradient_of(entry, walks));
  }
  const std::vector<Hyperparameters> unused(entries.size());
  Work work{.hyperparameters = unused,
            .segments = segments,
            .walks = walks,
            .revision = ++revision_,
            .gradients = gradients,
            .threads = threads};
  work.settings.norm_type = norm_type;
  work.settings.groups = static_cast<i32>(entries.size());
  work.settings.ranks = 1;

  if (!probe_) probe_ = make_backend(device_, {.allocator = allocator_});
  probe_->set_stream(stream_);
  const Slots slots = probe_->measure(work);
  tools().download(totals.data(), math::totals_of(slots.data, work.settings, 0),
                   std::span(totals).size_bytes());
  return totals;
}

}  // namespace halfstep
