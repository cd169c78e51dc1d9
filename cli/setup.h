// The model and optimizer that plan and bench are about.
#pragma once

#include "arguments.h"
#include "core/text.h"
#include "math/low_precision.h"
#include "step/options.h"

namespace halfstep::cli {

/// The rules that plan and bench take.
inline std::vector<std::string> fused_rules() {
  std::vector<std::string> names;
  for (const math::RuleInfo& rule : math::rules()) {
    if (rule.update.fused) names.push_back(rule.name);
  }
  return names;
}

/// Sizes are in bytes per parameter.
struct Setup {
  explicit Setup(const Arguments& arguments)
      : parameters(count_or(arguments, "parameters", 124'000'000, i64{1} << 48)),
        rule(word_or(arguments, "rule", "adamw", fused_rules())),
        format{moments_named(word_or(arguments, "moments", "fp32", {"fp32", "bf16", "8bit"})),
               word_or(arguments, "master", "yes", {"yes", "no"}) == "yes"},
        dtype(dtype_option(arguments).value_or(DType::bfloat16)) {
    require<UsageError>(format.master_weights || dtype != DType::float16, "fp16 needs a master.");
    require<UsageError>(format.moments == Moments::fp32 || dtype != DType::float64,
                        "fp64 has no low-precision moments.");
    require<UsageError>(format == Format{} || can_be_low_precision(), rule,
                        " needs fp32 moments and a master.");
  }

  [[nodiscard]] bool can_be_low_precision() const {
    const math::RuleInfo& info = math::rule_named(rule);
    return info.formula(info.values(hyperparameters)).can_be_low_precision;
  }

  [[nodiscard]] double weight() const { return static_cast<double>(size_of(dtype)); }

  [[nodiscard]] double master() const {
    const auto extra = master_dtype(dtype, format, math::rule_named(rule));
    return extra ? static_cast<double>(size_of(*extra)) : 0;
  }

  [[nodiscard]] double moments() const {
    const double scale = format.moments == Moments::eight_bit ? 2.0 / math::kGroup : 0;
    return (static_cast<double>(size_of(moment_dtype(dtype, format.moments))) + scale) *
           static_cast<double>(moment_names(rule, hyperparameters).size());
  }

  /// A step reads the gradient twice, and reads and writes the rest.
  [[nodiscard]] double traffic(double gradient) const {
    return 2 * (gradient + weight() + master() + moments());
  }

  /// Formats as "bfloat16, adamw with 8bit moments and no master".
  [[nodiscard]] std::string describe() const {
    return cat(dtype, ", ", rule, " with ", format.moments, " moments",
               format.master_weights ? "" : " and no master");
  }

  i64 parameters;
  std::string rule;
  Format format;
  DType dtype;
  Hyperparameters hyperparameters{.momentum = 0.9};
};

}  // namespace halfstep::cli
