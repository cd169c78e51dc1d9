#include "step/device_context.h"

#include <algorithm>

#include "core/float_mode.h"
#include "step/plan.h"

namespace halfstep {

void DeviceContext::set_stream(void* stream) {
  stream_ = stream;
  if (backend_) backend_->set_stream(stream);
  if (sleeper_) sleeper_->set_stream(stream);
}

Backend& DeviceContext::backend() {
  if (backend_) return *backend_;
  const auto& offload = choice_;
  if (offload && (device_.type != DeviceType::cpu || !offload->path.empty())) {
    auto made =
        std::make_unique<offload::OffloadBackend>(device_, *offload, allocator_, norm_type_);
    offload_ = made.get();
    backend_ = std::move(made);
  } else {
    backend_ = make_backend(device_, allocator_);
  }
  return *backend_;
}

offload::OffloadBackend* DeviceContext::offload() {
  backend();
  return offload_;
}

void DeviceContext::wait(std::optional<std::size_t> parameter) {
  if (offload_ != nullptr) offload_->wait(parameter);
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

DeviceOps& DeviceContext::ops_for(const Operand& gradient) {
  if (!gradient.on_host) return ops();
  offload_->host_gradients()->wait();
  if (!host_ops_) host_ops_ = make_device_ops({}, {});
  return *host_ops_;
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
  if (sample.groups == 0) return {};
  std::vector<math::Totals> totals = measure_where(false, sample, norm_type, threads);
  if (std::ranges::none_of(sample.tensors, &Operand::on_host)) return totals;
  const auto on_host = measure_where(true, sample, norm_type, threads);
  for (std::size_t i = 0; i < sample.tensors.size(); ++i) {
    const i32 group = sample.segments[i].group;
    if (sample.tensors[i].on_host) totals[group] = on_host[group];
  }
  return totals;
}

std::vector<math::Totals> DeviceContext::measure_where(bool on_host, const Sample& sample,
                                                       double norm_type, int threads) {
  std::vector<Operand> tensors = sample.tensors;
  for (Operand& tensor : tensors) tensor.present = tensor.present && tensor.on_host == on_host;
  const std::vector<math::Settings> unused(sample.groups);
  Work work{.group_settings = unused,
            .segments = sample.segments,
            .layouts = sample.layouts,
            .revision = ++revision_,
            .gradients = tensors,
            .threads = threads};
  work.settings.norm_type = norm_type;
  work.settings.groups = static_cast<i32>(sample.groups);
  work.settings.ranks = 1;

  DeviceOps& there = ops_for({.on_host = on_host});
  if (!probe_) probe_ = make_backend(device_, allocator_);
  probe_->set_stream(stream_);
  const auto host_probe = on_host ? make_backend({}, {}) : nullptr;
  const Slots slots = (on_host ? host_probe : probe_)->measure(work);
  std::vector<math::Totals> totals(sample.groups);
  there.download(totals.data(), math::totals_of(slots.data, work.settings, 0),
                 std::span(totals).size_bytes());
  return totals;
}

}  // namespace halfstep
