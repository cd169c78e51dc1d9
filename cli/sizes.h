// The memory that a parameter takes in each format.
#pragma once

#include <halfstep/options.h>

#include "commands.h"

namespace halfstep::cli {

struct Setup {
  std::int64_t parameters = 0;
  DType dtype = DType::bfloat16;
  std::string rule = "adamw";
  Hyperparameters hyperparameters{.momentum = 0.9};
  Format format{};

  /// Reads --parameters, --dtype, --rule, --moments and --master. Throws UsageError.
  explicit Setup(const Arguments& arguments);

  // Sizes in bytes per parameter.

  [[nodiscard]] double weight() const;
  [[nodiscard]] double master() const;
  [[nodiscard]] double moments() const;
  /// The bytes moved per parameter: a step reads the gradient twice, and reads and writes the rest.
  [[nodiscard]] double traffic(double gradient) const;

  /// Formats as "bfloat16, adamw with 8bit moments and no master".
  [[nodiscard]] std::string describe() const;
};

std::vector<std::string> fused_rules();
std::int64_t option_or(const Arguments& arguments, const std::string& name, std::int64_t fallback,
                       std::int64_t most);

}  // namespace halfstep::cli
