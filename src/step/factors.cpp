#include "step/factors.h"

#include <algorithm>
#include <cmath>
#include <map>

#include "step/plan.h"
#include "step/state.h"

namespace halfstep {
namespace {

/// Whether the step's multiplier can take it in. A clip by an infinite norm gives zero.
bool can_be_common(double factor) { return factor == 0 || (factor > 1e-30 && factor < 1e30); }

}  // namespace

Tensor wide_copy_of_gradient(const Entry& entry, double factor, Workbench& bench, int threads) {
  PieceList list{.pieces = {}, .walks = {}, .threads = threads};
  const Operand gradient = gradient_of(entry, list.walks);
  const DType dtype = real_dtype(gradient.dtype);
  const Range range = entry.range();
  const auto memory = bench.tools().allocate(range.size() * size_of(dtype));
  add_copy(list, {{memory.get(), kNoWalk, dtype, true}, 0}, {gradient, range.begin}, range.size());
  bench.tools().copy(list, math::Copy::scaled, factor);
  bench.tools().finish();
  if (!entry.shard) return tensor_like(entry, dtype, bench.device(), memory, 0);
  return {{memory.get(), dtype, {range.size()}, {}, bench.device()}, memory};
}

CommonFactor unify_factors(std::span<const double> factors, Parameters& parameters,
                           StandIns& stand_ins, Workbench& bench, int threads) {
  std::vector<std::size_t> present;
  std::map<double, i64> elements;
  for (std::size_t i = 0; i < factors.size(); ++i) {
    const Entry& entry = parameters.at(i);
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
    stand_ins.put(i, wide_copy_of_gradient(parameters.at(i), factors[i] / common, bench, threads));
  }
  return {.value = common};
}

}  // namespace halfstep
