// One local parameter, with the part of it that this rank steps.
#pragma once

#include <halfstep/optimizer.h>

#include <optional>

#include "backend/work.h"
#include "core/strides.h"
#include "math/rule_table.h"

namespace halfstep {

struct Entry : Parameter {
  i32 group = 0;
  DimOrder order{};  ///< The state's dimension order, kept if the weight's strides change.
  std::optional<ParameterState> state{};
  const math::RuleInfo* rule = nullptr;  ///< The group's rule; `formula` is the group's too.
  const math::FormulaInfo* formula = nullptr;
  Format format{};
  double cost = 0;      ///< Under Muon, the work of orthogonalising the local tensor.
  u64 key = 0;          ///< The stochastic-rounding key, equal on all replicas.
  bool counted = true;  ///< Whether this rank counts the gradient in the norm.
  /// Under ZeRO, the elements whose state is here. `mean` then takes the gradient's place.
  std::optional<Range> shard{};
  Operand mean{};

  [[nodiscard]] Range range() const { return shard.value_or(Range{0, weight.elements()}); }
  /// Whether a step would update this parameter.
  [[nodiscard]] bool stepped() const { return shard ? mean.present : gradient.has_value(); }
};

}  // namespace halfstep
