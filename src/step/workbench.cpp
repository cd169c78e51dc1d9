#include "step/workbench.h"

#include "step/plan.h"

namespace halfstep {

Tools& Workbench::tools() {
  if (!tools_) tools_ = make_tools(device_, allocator_);
  tools_->set_stream(stream_);
  return *tools_;
}

void Workbench::Sample::add(const Operand& tensor, Range range, std::size_t group) {
  segments.push_back(
      {.begin = range.begin, .count = range.size(), .group = static_cast<i32>(group)});
  tensors.push_back(tensor);
  groups = larger(groups, group + 1);
}

std::vector<math::Totals> Workbench::measure_each(const Parameters& parameters, double norm_type,
                                                  int threads) {
  Sample sample;
  for (const Entry& entry : parameters.entries()) {
    sample.add(gradient_of(entry, sample.walks), entry.range(), sample.groups);
  }
  return measure(sample, norm_type, threads);
}

std::vector<math::Totals> Workbench::measure(const Sample& sample, double norm_type, int threads) {
  std::vector<math::Totals> totals(sample.groups);
  if (totals.empty()) return totals;
  const std::vector<Hyperparameters> unused(sample.groups);
  Work work{.hyperparameters = unused,
            .segments = sample.segments,
            .walks = sample.walks,
            .revision = ++revision_,
            .gradients = sample.tensors,
            .threads = threads};
  work.settings.norm_type = norm_type;
  work.settings.groups = static_cast<i32>(sample.groups);
  work.settings.ranks = 1;

  if (!probe_) probe_ = make_backend(device_, {.allocator = allocator_});
  probe_->set_stream(stream_);
  const Slots slots = probe_->measure(work);
  tools().download(totals.data(), math::totals_of(slots.data, work.settings, 0),
                   std::span(totals).size_bytes());
  return totals;
}

}  // namespace halfstep
