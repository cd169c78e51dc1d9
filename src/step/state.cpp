#include "step/state.h"

#include <array>
#include <map>
#include <set>

#include "backend/cpu/cpu_backend.h"
#include "core/cursor.h"
#include "step/options.h"
#include "step/plan.h"

namespace halfstep {
namespace {

/// A state array to allocate.
struct Wanted {
  std::optional<DType> dtype;
  i64 count = 0;
  std::size_t offset = 0;

  [[nodiscard]] std::size_t bytes() const { return dtype ? size_of(*dtype) * count : 0; }
};

// Indices into Wants. The moments come first.
constexpr std::size_t kScalesAt = math::kMostMoments;
constexpr std::size_t kMasterAt = kScalesAt + math::kMostMoments;
constexpr std::size_t kAverageAt = kMasterAt + 1;
using Wants = std::array<Wanted, kAverageAt + 1>;

Wants wants_of(const Entry& entry, std::size_t moments) {
  Wants wants{};
  const std::size_t held = entry.state ? entry.state->moments.size() : 0;
  const i64 count = entry.range().size();
  for (std::size_t k = held; k < moments; ++k) {
    wants[k] = {moment_dtype(entry.weight.dtype, entry.format.moments), count};
    if (entry.format.moments != Moments::eight_bit) continue;
    wants[kScalesAt + k] = {DType::bfloat16, divide_up(count, math::kGroup)};
  }
  if (entry.state) return wants;
  wants[kMasterAt] = {master_dtype(entry.weight.dtype, entry.format, *entry.rule), count};
  return wants;
}

Wants wants_of_average(const Entry& entry) {
  Wants wants{};
  wants[kAverageAt] = {real_dtype(entry.weight.dtype), entry.range().size()};
  return wants;
}

/// On a GPU an allocation ends past this size, so that it may fit where activations were.
constexpr std::size_t kGpuAllocationBytes = std::size_t{256} << 20;

/// The state of some parameters, in one piece of memory. Their step counts come first, unless that
/// is a file: then they are apart, so that a step can count without it.
struct Allocation {
  std::vector<std::size_t> indices;
  std::vector<Wants> wants;
  std::shared_ptr<void> memory;
  std::shared_ptr<void> steps;
};

/// Sets the offsets, and returns the size. Each kind of state is contiguous, so a step streams
/// through small tensors as through one.
std::size_t lay_out(std::span<Wants> all, const Backend& backend) {
  Cursor cursor(larger(backend.page_bytes(), Cursor::kAlignment));
  if (backend.page_bytes() == 0) cursor.take(all.size() * sizeof(double));
  for (std::size_t kind = 0; kind <= kAverageAt; ++kind) {
    for (Wants& wants : all) {
      if (wants[kind].dtype) wants[kind].offset = cursor.take(wants[kind].bytes());
    }
  }
  return cursor.end();
}

void hand_out(const Allocation& allocation, Device device, Parameters& parameters) {
  const auto& [indices, wants, memory, steps] = allocation;
  for (std::size_t i = 0; i < indices.size(); ++i) {
    const Entry& entry = parameters.at(indices[i]);
    ParameterState state = entry.state.value_or(ParameterState{});
    if (state.moments.empty() && !wants[i][kAverageAt].dtype) {
      state.step = {{static_cast<double*>(steps.get()) + i, DType::float64, {}, {}, device}, steps};
    }
    for (std::size_t kind = 0; kind <= kAverageAt; ++kind) {
      const auto& [dtype, count, offset] = wants[i][kind];
      if (!dtype) continue;
      const bool is_scales = kind >= kScalesAt && kind < kMasterAt;
      const Tensor tensor = is_scales ? flat_tensor(count, *dtype, device, memory, offset)
                                      : state_array(entry, *dtype, device, memory, offset);
      if (kind < kMasterAt) (is_scales ? state.scales : state.moments).push_back(tensor);
      if (kind == kMasterAt) state.master = tensor;
      if (kind == kAverageAt) state.average = tensor;
    }
    parameters.set_state(indices[i], std::move(state));
  }
}

void allocate(Parameters& parameters, Indices indices, std::span<const Wants> wants,
              Backend& backend, Paging paging, int threads) {
  const Device device = backend.state_device();
  std::vector<Allocation> allocations;
  std::size_t bytes = 0;
  for (std::size_t i = 0; i < indices.size(); ++i) {
    if (i == 0 || (device.type != DeviceType::cpu && bytes >= kGpuAllocationBytes)) {
      allocations.emplace_back();
      bytes = 0;
    }
    for (const Wanted& wanted : wants[i]) bytes += wanted.bytes();
    allocations.back().indices.push_back(indices[i]);
    allocations.back().wants.push_back(wants[i]);
  }
  // All memory first, so that running out of it changes nothing.
  for (Allocation& each : allocations) {
    each.memory = backend.allocate(lay_out(each.wants, backend), paging, threads);
    each.steps = backend.page_bytes() == 0
                     ? each.memory
                     : cpu::allocate_host(each.wants.size() * sizeof(double), Paging::on_write, 0);
  }
  for (const Allocation& each : allocations) hand_out(each, device, parameters);
}

}  // namespace

Tensor state_array(const Entry& entry, DType dtype, Device device,
                   const std::shared_ptr<void>& memory, std::size_t offset) {
  return entry.shard ? flat_tensor(entry.shard->size(), dtype, device, memory, offset)
                     : tensor_like(entry, dtype, device, memory, offset);
}

Tensor flat_tensor(i64 count, DType dtype, Device device, const std::shared_ptr<void>& memory,
                   std::size_t offset) {
  return {{at_offset<char>(memory.get(), offset), dtype, {count}, {1}, device}, memory};
}

Tensor tensor_like(const Entry& entry, DType dtype, Device device,
                   const std::shared_ptr<void>& memory, std::size_t offset) {
  const auto& shape = entry.weight.shape;
  return {{static_cast<char*>(memory.get()) + offset, dtype, shape,
           dense_strides(shape, entry.order), device},
          memory};
}

bool lacks_state(const Entry& entry) {
  return !entry.state || entry.state->moments.size() < entry.formula->moments;
}

void allocate_state(Parameters& parameters, Indices indices, Backend& backend, Paging paging,
                    int threads, Indices moments) {
  std::vector<Wants> wants;
  for (std::size_t i = 0; i < indices.size(); ++i) {
    const Entry& entry = parameters.at(indices[i]);
    wants.push_back(wants_of(entry, moments.empty() ? entry.formula->moments : moments[i]));
  }
  allocate(parameters, indices, wants, backend, paging, threads);
}

void allocate_with_spares(Parameters& parameters, Indices indices, Backend& backend,
                          Indices moments) {
  std::vector<std::size_t> used(moments.begin(), moments.end());
  std::vector<std::size_t> with_spares;
  std::vector<std::size_t> all;
  for (std::size_t i = 0; i < used.size(); ++i) {
    used[i] = std::min(moments[i], parameters.at(indices[i]).formula->moments);
    if (used[i] == moments[i]) continue;
    with_spares.push_back(indices[i]);
    all.push_back(moments[i]);
  }
  allocate_state(parameters, indices, backend, Paging::on_write, 0, used);
  allocate_state(parameters, with_spares, backend, Paging::on_write, 0, all);
}

void keep_spare_moments(Parameters& parameters, Indices indices, bool keep, DeviceContext& device) {
  std::vector<std::size_t> changed;
  std::vector<std::size_t> moments;
  for (const std::size_t index : std::set(indices.begin(), indices.end())) {
    const Entry& entry = parameters.at(index);
    const std::size_t wanted = keep ? entry.rule->state.size() : entry.formula->moments;
    if (!entry.state) continue;
    if (keep ? entry.state->moments.size() >= wanted : entry.state->moments.size() <= wanted)
      continue;
    check_format(entry, wanted);
    changed.push_back(index);
    moments.push_back(wanted);
  }
  if (changed.empty()) return;
  device.release_work();
  if (keep)
    return allocate_state(parameters, changed, device.state_backend(), Paging::on_write, 0,
                          moments);
  for (std::size_t i = 0; i < changed.size(); ++i) {
    ParameterState state = parameters.at(changed[i]).state.value();
    state.moments.resize(moments[i]);
    state.scales.resize(std::min(state.scales.size(), moments[i]));
    parameters.set_state(changed[i], std::move(state));
  }
}

std::size_t bytes_to_come(const Parameters& parameters, bool with_averages,
                          const Backend& backend) {
  std::vector<Wants> wants;
  for (const Entry& entry : parameters.entries()) {
    if (entry.frozen) continue;
    wants.push_back(wants_of(entry, entry.formula->moments));
    if (with_averages && !(entry.state && entry.state->average))
      wants.push_back(wants_of_average(entry));
  }
  return lay_out(wants, backend);
}

void allocate_averages(Parameters& parameters, Indices indices, Backend& backend, int threads) {
  std::vector<Wants> wants;
  for (const std::size_t index : indices) wants.push_back(wants_of_average(parameters.at(index)));
  allocate(parameters, indices, wants, backend, Paging::on_write, threads);
}

void start_averages(Parameters& parameters, Indices indices, Backend& backend, int threads) {
  std::vector<std::size_t> lacking;
  for (const std::size_t index : std::set(indices.begin(), indices.end())) {
    const Entry& entry = parameters.at(index);
    if (entry.state && !entry.state->average) lacking.push_back(index);
  }
  allocate_averages(parameters, lacking, backend, threads);
  for (const std::size_t index : lacking) {
    std::vector<StridedLayout> layouts;
    const Segment segment = segment_of(parameters.at(index), layouts);
    backend.start_average(segment, layouts);
  }
}

void make_state(Parameters& parameters, Indices indices, bool all_moments, DeviceContext& device) {
  std::vector<std::size_t> distinct;
  std::vector<std::size_t> moments;
  std::map<std::size_t, std::optional<ParameterState>> before;
  for (const std::size_t index : indices) {
    const Entry& entry = parameters.at(index);
    if (!before.emplace(index, entry.state).second) continue;
    distinct.push_back(index);
    moments.push_back(all_moments ? entry.rule->state.size() : entry.formula->moments);
    check_format(entry, moments.back());
  }
  device.release_work();
  for (const std::size_t index : distinct) parameters.set_state(index, std::nullopt);
  try {
    allocate_with_spares(parameters, distinct, device.state_backend(), moments);
  } catch (...) {
    for (auto& [index, state] : before) parameters.set_state(index, std::move(state));
    throw;
  }
}

void refresh_masters(const Parameters& parameters, Backend& backend) {
  std::vector<StridedLayout> layouts;
  std::vector<Segment> segments;
  for (const Entry& entry : parameters.entries()) {
    if (entry.state && entry.state->master) segments.push_back(segment_of(entry, layouts));
  }
  for (const Segment& segment : segments) backend.reset_master(segment, layouts);
}

Tensor master_of(const Parameters& parameters, std::size_t index, const ParallelContext& parallel,
                 Backend& backend) {
  const Entry& entry = parameters.at(index);
  parallel.wait();
  std::vector<StridedLayout> layouts;
  const Segment segment = segment_of(entry, layouts);
  const DType dtype = real_dtype(entry.weight.dtype);
  const auto own = backend.copy_master(segment, layouts);
  if (!entry.shard) return tensor_like(entry, dtype, entry.weight.device, own, 0);
  parallel.check_layout();
  Sharding& sharding = parallel.sync().sharding();
  sharding.on_all_ranks(index, true);
  return sharding.whole_of(entry, index,
                           flat_tensor(segment.count, dtype, entry.weight.device, own, 0), 1);
}

std::optional<Tensor> average_of(const Parameters& parameters, std::size_t index,
                                 const ParallelContext& parallel, Backend& backend) {
  const Entry& entry = parameters.at(index);
  auto own = entry.state ? entry.state->average : std::nullopt;
  std::ignore = backend.loss_scale();  // Orders the stream after the back end's work.
  if (!entry.shard) return own;
  parallel.check_layout();
  Sharding& sharding = parallel.sync().sharding();
  if (!sharding.on_all_ranks(index, own.has_value())) return std::nullopt;
  return sharding.whole_of(entry, index, own.value(), 1);
}

std::optional<ParameterState> whole_state(const Parameters& parameters, std::size_t index,
                                          const ParallelContext& parallel, Backend& backend) {
  const Entry& entry = parameters.at(index);
  if (!entry.shard) return entry.state;
  parallel.check_layout();
  Sharding& sharding = parallel.sync().sharding();
  if (!sharding.on_all_ranks(index, entry.state.has_value())) return std::nullopt;
  std::ignore = backend.loss_scale();  // Orders the stream after the back end's work.
  ParameterState whole = entry.state.value();
  whole.gradient.reset();
  for (Tensor& moment : whole.moments) moment = sharding.whole_of(entry, index, moment, 1);
  for (Tensor& scales : whole.scales)
    scales = sharding.whole_of(entry, index, scales, math::kGroup);
  if (whole.master) whole.master = sharding.whole_of(entry, index, *whole.master, 1);
  if (whole.average) whole.average = sharding.whole_of(entry, index, *whole.average, 1);
  return whole;
}

void add_memory(const Parameters& parameters, MemoryUse& use) {
  for (const Entry& entry : parameters.entries()) {
    use.weights += entry.weight.bytes();
    if (entry.gradient) use.gradients += entry.gradient->bytes();
    if (const auto& state = entry.state) {
      use.masters += state->master ? state->master->bytes() : 0;
      for (const Tensor& moment : state->moments) use.moments += moment.bytes();
      for (const Tensor& scales : state->scales) use.moments += scales.bytes();
      use.averages += state->average ? state->average->bytes() : 0;
      use.buffers += state->step.bytes() + (state->gradient ? state->gradient->bytes() : 0);
    }
  }
}

}  // namespace halfstep
