#include "step/state.h"

#include "backend/cpu/host_memory.h"
#include "core/cursor.h"

namespace halfstep {
namespace {

struct Offsets {
  std::size_t exp_avg, exp_avg_sq, extra;
};

/// For the elements that this rank steps.
Tensor state_tensor(const Entry& entry, DType dtype, Device device,
                    const std::shared_ptr<void>& memory, std::size_t offset) {
  if (!entry.shard) return tensor_like(entry, dtype, device, memory, offset);
  return {{at_offset<char>(memory.get(), offset), dtype, {entry.shard->size()}, {1}, device},
          memory};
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
                const TensorView& shard) {
  const std::size_t bytes = entry.weight.elements() * size_of(shard.dtype);
  const auto memory = shard.device.type == DeviceType::cpu
                          ? cpu::allocate_host(bytes, Paging::on_write, 0)
                          : shards.tools().allocate(bytes);
  Tensor whole = tensor_like(entry, shard.dtype, shard.device, memory, 0);
  shards.gather(parameter, shard, whole);
  return whole;
}

void allocate_state(Parameters& parameters, std::span<const std::size_t> indices, Backend& backend,
                    Paging paging, int threads) {
  if (indices.empty()) return;
  // Each kind of state lies in one run, so that a step streams through many small tensors as
  // through one large one.
  Cursor cursor;
  cursor.take(indices.size() * sizeof(float));
  std::vector<Offsets> offsets(indices.size());
  for (const auto kind : {&Offsets::exp_avg, &Offsets::exp_avg_sq, &Offsets::extra}) {
    for (std::size_t i = 0; i < indices.size(); ++i) {
      const TensorView& weight = parameters.at(indices[i]).weight;
      const std::size_t size =
          kind == &Offsets::extra ? extra_size(weight.dtype) : size_of(real_dtype(weight.dtype));
      offsets[i].*kind =
          cursor.take(size * static_cast<std::size_t>(parameters.at(indices[i]).range().size()));
    }
  }

  const Device device = backend.state_device();
  const auto memory = backend.allocate(cursor.end(), paging, threads);
  for (std::size_t i = 0; i < indices.size(); ++i) {
    const Entry& entry = parameters.at(indices[i]);
    const DType real = real_dtype(entry.weight.dtype);
    ParameterState state;
    state.step.data = static_cast<float*>(memory.get()) + i;
    state.step.device = device;
    state.step.owner = memory;
    state.exp_avg = state_tensor(entry, real, device, memory, offsets[i].exp_avg);
    state.exp_avg_sq = state_tensor(entry, real, device, memory, offsets[i].exp_avg_sq);
    if (const auto extra = extra_dtype(entry.weight.dtype)) {
      state.master = state_tensor(entry, *extra, device, memory, offsets[i].extra);
    }
    parameters.set_state(indices[i], std::move(state));
  }
}

}  // namespace halfstep
