#include "arguments.h"

#include <array>
#include <charconv>

#include "core/text.h"

namespace halfstep::cli {

DType dtype_named(const std::string& name) {
  constexpr std::array kShort{"fp16", "bf16", "fp32", "fp64"};  // In the order of DType.
  for (std::size_t i = 0; i < kShort.size(); ++i) {
    const auto dtype = static_cast<DType>(i);
    if (name == kShort[i] || name == to_string(dtype)) return dtype;
  }
  throw UsageError(cat("--dtype must be fp16, bf16, fp32 or fp64, not '", name, "'."));
}

std::int64_t count_in(const std::string& option, const std::string& text, std::int64_t most) {
  double value = 0;
  const char* last = text.data() + text.size();
  const auto [end, error] = std::from_chars(text.data(), last, value);
  const std::string_view unit(end, last);
  value *= unit.empty() ? 1 : unit == "k" ? 1e3 : unit == "M" ? 1e6 : unit == "B" ? 1e9 : 0;
  require<UsageError>(error == std::errc{} && value >= 1 && value <= static_cast<double>(most),
                      "--", option, " must be a number from 1 to ", most, ", not '", text, "'.");
  return static_cast<std::int64_t>(value);
}

}  // namespace halfstep::cli
