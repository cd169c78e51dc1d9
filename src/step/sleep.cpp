#include "step/sleep.h"

#include <algorithm>

#include "step/state.h"

namespace halfstep {
namespace {

/// A move holds at most about this much of a file in memory.
constexpr std::size_t kBytesBetweenEvictions = std::size_t{256} << 20;

std::vector<const Tensor*> arrays_of(const ParameterState& state) {
  std::vector<const Tensor*> arrays{&state.step};
  for (const Tensor& moment : state.moments) arrays.push_back(&moment);
  for (const Tensor& scales : state.scales) arrays.push_back(&scales);
  if (state.master) arrays.push_back(&*state.master);
  if (state.average) arrays.push_back(&*state.average);
  return arrays;
}

void copy_array(const Tensor& to, const Tensor& from, DeviceOps& ops) {
  if (to.bytes() == 0) return;
  if (from.device.type != DeviceType::cpu) return ops.download(to.data, from.data, to.bytes());
  if (to.device.type != DeviceType::cpu) return ops.upload(to.data, from.data, to.bytes());
  std::copy_n(static_cast<const char*>(from.data), to.bytes(), static_cast<char*>(to.data));
}

/// `file` is the one that the state goes to or comes from, or null.
void move_state(Parameters& parameters, DeviceContext& device, Backend& to,
                const offload::StateFile* file) {
  std::vector<std::size_t> indices;
  std::vector<std::size_t> moments;
  std::vector<std::size_t> averaged;
  std::vector<ParameterState> before;
  for (std::size_t i = 0; i < parameters.entries().size(); ++i) {
    const auto& state = parameters.at(i).state;
    if (!state) continue;
    indices.push_back(i);
    moments.push_back(state->moments.size());
    if (state->average) averaged.push_back(i);
    before.push_back(*state);
  }
  for (const std::size_t index : indices) parameters.set_state(index, std::nullopt);
  try {
    allocate_with_spares(parameters, indices, to, moments);
    allocate_averages(parameters, averaged, to, 0);
    std::size_t moved = 0;
    for (std::size_t k = 0; k < indices.size(); ++k) {
      const auto sources = arrays_of(before[k]);
      const auto targets = arrays_of(parameters.at(indices[k]).state.value());
      for (std::size_t a = 0; a < sources.size(); ++a) {
        copy_array(*targets[a], *sources[a], device.ops());
        moved += sources[a]->bytes();
      }
      if (file != nullptr && (moved >= kBytesBetweenEvictions || k + 1 == indices.size())) {
        file->evict();
        moved = 0;
      }
    }
  } catch (...) {
    for (std::size_t k = 0; k < indices.size(); ++k)
      parameters.set_state(indices[k], std::move(before[k]));
    throw;
  }
}

}  // namespace

void put_to_sleep(Parameters& parameters, DeviceContext& device, const std::string& path,
                  const Allocator& allocator) {
  const Offload place{.gradients = true, .path = path};  // This back end keeps nothing on a GPU.
  validate(place);
  const Backend& present = device.state_backend();
  const bool is_on_host = present.state_device().type == DeviceType::cpu;
  if (is_on_host && (path.empty() || present.page_bytes() != 0)) return;
  auto sleeper = std::make_unique<offload::OffloadBackend>(device.device(), place, allocator, 2);
  sleeper->set_stream(device.stream());
  move_state(parameters, device, *sleeper, sleeper->file());
  device.set_sleeper(std::move(sleeper));
}

void wake_up(Parameters& parameters, DeviceContext& device) {
  if (device.sleeper() == nullptr) return;
  device.sleeper()->check_intact();
  move_state(parameters, device, device.backend(), device.sleeper()->file());
  device.set_sleeper(nullptr);
}

}  // namespace halfstep
