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
  DimOrder order{};  ///< The state's. It stays when the weight is laid out anew.
  std::optional<ParameterState> state{};
  const math::RuleInfo* rule = nullptr;  ///< Its group's, as is the formula.
  const math::FormulaInfo* formula = nullptr;
  Format format{};
  u64 key = 0;          ///< Of the lean formats' noise. Replicas have the same.
  bool counted = true;  ///< In the norm, by this rank.
  /// Under ZeRO, the elements whose state is here. `mean` then takes the gradient's place.
  std::optional<Range> shard{};
  Operand mean{};

  [[nodiscard]] Range range() const { return shard.value_or(Range{0, weight.elements()}); }
  /// Whether a step would update it.
  [[nodiscard]] bool stepped() const { return shard ? mean.present : gradient.has_value(); }
};

}  // namespace halfstep
