#include "step/stand_ins.h"

#include <algorithm>
#include <cmath>
#include <map>

#include "step/plan.h"
#include "step/state.h"

namespace halfstep {
namespace {

/// Whether the step's multiplier can absorb `factor`. A clip by an infinite norm gives zero.
bool can_be_common(double factor) { return factor == 0 || (factor > 1e-30 && factor < 1e30); }

}  // namespace

// A gradient may have had two stand-ins, so restore in reverse order.
StandIns::~StandIns() {
  for (auto last = replaced_.rbegin(); last != replaced_.rend(); ++last) {
    parameters_.swap_gradient(last->parameter, last->callers);
  }
}

void StandIns::restore(std::span<const std::size_t> parameters) {
  const auto is_meant = [&](const Replaced& replaced) {
    return std::ranges::binary_search(parameters, replaced.parameter);
  };
  for (auto last = replaced_.rbegin(); last != replaced_.rend(); ++last) {
    if (is_meant(*last)) parameters_.swap_gradient(last->parameter, last->callers);
  }
  std::erase_if(replaced_, is_meant);
}

void StandIns::put(std::size_t parameter, Tensor gradient) {
  if (const auto shard = parameters_.at(parameter).shard) {
    means_.push_back(gradient.owner);
    Operand mean = shard_operand(gradient.data, gradient.dtype, *shard);
    mean.on_host = gradient.device != parameters_.device();
    return parameters_.set_mean(parameter, mean);
  }
  Replaced& replaced = replaced_.emplace_back(Replaced{parameter, gradient, std::move(gradient)});
  parameters_.swap_gradient(parameter, replaced.callers);
}

Tensor wide_copy_of_gradient(const Entry& entry, double factor, const SyncScope& scope) {
  ChunkList list{.threads = scope.threads};
  const Operand gradient = gradient_of(entry, list.layouts);
  DeviceOps& ops = scope.device.ops_for(gradient);
  const Device device = gradient.on_host ? Device{} : scope.device.device();
  const DType dtype = real_dtype(gradient.dtype);
  const Range range = entry.range();
  const auto memory = ops.allocate(range.size() * size_of(dtype));
  add_copy(list, {{memory.get(), kContiguous, dtype, true}, 0}, {gradient, range.begin},
           range.size());
  ops.copy(list, math::Copy::scaled, factor);
  ops.finish();
  if (!entry.shard) return tensor_like(entry, dtype, device, memory, 0);
  return {{memory.get(), dtype, {range.size()}, {}, device}, memory};
}

CommonFactor unify_factors(std::span<const double> factors, const SyncScope& scope) {
  std::vector<std::size_t> present;
  std::map<double, i64> elements;
  for (std::size_t i = 0; i < factors.size(); ++i) {
    const Entry& entry = scope.parameters.at(i);
    if (!entry.stepped()) continue;
    if (std::isnan(factors[i])) return {.not_a_number = true};
    present.push_back(i);
    if (can_be_common(factors[i])) elements[factors[i]] += entry.weight.elements();
  }
  const auto is_zero = [&](std::size_t i) { return factors[i] == 0; };
  if (!std::ranges::all_of(present, is_zero)) elements.erase(0);
  const auto most = std::ranges::max_element(elements, {}, &std::pair<const double, i64>::second);
  const double common = most == elements.end() ? 1 : most->first;
  for (const std::size_t i : present) {
    if (factors[i] == common) continue;
    scope.stand_ins.put(i,
                        wide_copy_of_gradient(scope.parameters.at(i), factors[i] / common, scope));
  }
  return {.value = common};
}

}  // namespace halfstep
