#include "step/state.h"

#include <array>

#include "backend/cpu/host_memory.h"
#include "core/cursor.h"
#include "math/catalogue.h"
#include "step/formats.h"
#include "step/options.h"

namespace halfstep {
namespace {

/// An array that a parameter lacks.
struct Wanted {
  std::optional<DType> dtype;
  i64 count = 0;
  std::size_t offset = 0;
};

// After the moments.
constexpr std::size_t kScalesAt = math::kMostMoments;
constexpr std::size_t kMasterAt = kScalesAt + math::kMostLeanMoments;
constexpr std::size_t kGradientAt = kMasterAt + 1;
using Wants = std::array<Wanted, kGradientAt + 1>;

Wants wants_of(const Entry& entry, std::size_t moments, bool external) {
  const DType real = real_dtype(entry.weight.dtype);
  Wants wants{};
  const std::size_t held = entry.state ? entry.state->moments.size() : 0;
  const i64 count = entry.range().size();
  for (std::size_t k = held; k < moments; ++k) {
    wants[k] = {moment_dtype(entry.weight.dtype, entry.format.moments), count};
    if (entry.format.moments != Moments::eight_bit) continue;
    wants[kScalesAt + k] = {DType::bfloat16, divide_up(count, math::kGroup)};
  }
  if (entry.state) return wants;
  wants[kMasterAt] = {master_dtype(entry.weight.dtype, entry.format, external), count};
  if (external) wants[kGradientAt] = {real, count};
  return wants;
}

Tensor flat_tensor(i64 count, DType dtype, Device device, const std::shared_ptr<void>& memory,
                   std::size_t offset) {
  return {{at_offset<char>(memory.get(), offset), dtype, {count}, {1}, device}, memory};
}

}  // namespace

Tensor tensor_like(const Entry& entry, DType dtype, Device device,
                   const std::shared_ptr<void>& memory, std::size_t offset) {
  const auto& shape = entry.weight.shape;
  return {{static_cast<char*>(memory.get()) + offset, dtype, shape,
           dense_strides(shape, entry.order), device},
          memory};
}

Tensor whole_of(zero::Shards& shards, const Entry& entry, std::size_t parameter,
                const TensorView& shard, i64 per) {
  const i64 count = divide_up(entry.weight.elements(), per);
  const std::size_t bytes = count * size_of(shard.dtype);
  const auto memory = shard.device.type == DeviceType::cpu
                          ? cpu::allocate_host(bytes, Paging::on_write, 0)
                          : shards.tools().allocate(bytes);
  Tensor whole = per == 1 ? tensor_like(entry, shard.dtype, shard.device, memory, 0)
                          : flat_tensor(count, shard.dtype, shard.device, memory, 0);
  shards.gather(parameter, shard, whole, per);
  return whole;
}

bool lacks_state(const Entry& entry) {
  return !entry.state || entry.state->moments.size() < math::moments_of(entry.formula).size();
}

void allocate_state(Parameters& parameters, std::span<const std::size_t> indices, Backend& backend,
                    Paging paging, int threads, std::span<const std::size_t> moments) {
  if (indices.empty()) return;
  std::vector<Wants> wants;
  for (std::size_t i = 0; i < indices.size(); ++i) {
    const Entry& entry = parameters.at(indices[i]);
    const auto count = moments.empty() ? math::moments_of(entry.formula).size() : moments[i];
    wants.push_back(wants_of(entry, count, is_external(parameters.rule())));
  }
  // Each kind of state lies in one run, so that a step streams through many small tensors as
  // through one large one.
  Cursor cursor;
  cursor.take(indices.size() * sizeof(double));
  for (std::size_t kind = 0; kind <= kGradientAt; ++kind) {
    for (std::size_t i = 0; i < indices.size(); ++i) {
      auto& [dtype, count, offset] = wants[i][kind];
      if (dtype) offset = cursor.take(size_of(*dtype) * count);
    }
  }

  const Device device = backend.state_device();
  const auto memory = backend.allocate(cursor.end(), paging, threads);
  for (std::size_t i = 0; i < indices.size(); ++i) {
    const Entry& entry = parameters.at(indices[i]);
    ParameterState state = entry.state.value_or(ParameterState{});
    if (state.moments.empty()) {
      state.step = {{static_cast<double*>(memory.get()) + i, DType::float64, {}, {}, device},
                    memory};
    }
    for (std::size_t kind = 0; kind <= kGradientAt; ++kind) {
      const auto& [dtype, count, offset] = wants[i][kind];
      if (!dtype) continue;
      const bool is_scales = kind >= kScalesAt && kind < kMasterAt;
      const Tensor tensor = entry.shard || is_scales
                                ? flat_tensor(count, *dtype, device, memory, offset)
                                : tensor_like(entry, *dtype, device, memory, offset);
      if (kind < kMasterAt) (is_scales ? state.scales : state.moments).push_back(tensor);
      if (kind == kMasterAt) state.master = tensor;
      if (kind == kGradientAt) state.gradient = tensor;
    }
    parameters.set_state(indices[i], std::move(state));
  }
}

}  // namespace halfstep
