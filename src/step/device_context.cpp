#include "step/device_context.h"

#include "core/float_mode.h"
#include "step/plan.h"

namespace halfstep {

void DeviceContext::set_stream(void* stream) {
  stream_ = stream;
  if (backend_) backend_->set_stream(stream);
}

Backend& DeviceContext::backend() {
  if (!backend_) backend_ = make_backend(device_, {.offload = offload_, .allocator = allocator_});
  return *backend_;
}

void DeviceContext::release_work() {
  backend().release_work();
  if (ops_) ops().finish();
}

DeviceOps& DeviceContext::ops() {
  if (!ops_) ops_ = make_device_ops(device_, allocator_);
  ops_->set_stream(stream_);
  return *ops_;
}

void DeviceContext::Sample::add(const Operand& tensor, Range range, std::size_t group) {
  segments.push_back(
      {.begin = range.begin, .count = range.size(), .group = static_cast<i32>(group)});
  tensors.push_back(tensor);
  groups = larger(groups, group + 1);
}

std::vector<math::Totals> DeviceContext::measure_each(const Parameters& parameters,
                                                      double norm_type, int threads) {
  Sample sample;
  for (const Entry& entry : parameters.entries()) {
    sample.add(gradient_of(entry, sample.layouts), entry.range(), sample.groups);
  }
  return measure(sample, norm_type, threads);
}

std::vector<double> DeviceContext::norms(const Sample& sample, double norm_type, int threads) {
  const DefaultFloatMode mode;
  std::vector<double> found;
  for (const math::Totals& totals : measure(sample, norm_type, threads)) {
    math::Merged merged{};
    math::merge(merged, totals, norm_type);
    found.push_back(math::norm_of(merged, norm_type));
  }
  return found;
}

std::vector<math::Totals> DeviceContext::measure(const Sample& sample, double norm_type,
                                                 int threads) {
  std::vector<math::Totals> totals(sample.groups);
  if (totals.empty()) return totals;
  const std::vector<math::Settings> unused(sample.groups);
  Work work{.group_settings = unused,
            .segments = sample.segments,
            .layouts = sample.layouts,
            .revision = ++revision_,
            .gradients = sample.tensors,
            .threads = threads};
  work.settings.norm_type = norm_type;
  work.settings.groups = static_cast<i32>(sample.groups);
  work.settings.ranks = 1;

  if (!probe_) probe_ = make_backend(device_, {.allocator = allocator_});
  probe_->set_stream(stream_);
  const Slots slots = probe_->measure(work);
  ops().download(totals.data(), math::totals_of(slots.data, work.settings, 0),
                 std::span(totals).size_bytes());
  return totals;
}

}  // namespace halfstep
