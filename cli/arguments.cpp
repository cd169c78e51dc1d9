#include "arguments.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>

#include "core/text.h"

namespace halfstep::cli {
namespace {

/// Removes underscores, and commas that separate thousands. Any other comma stays and is refused,
/// since "1,5B" may mean 1.5B.
std::string without_separators(const std::string& text) {
  std::string digits;
  for (std::size_t i = 0; i < text.size(); ++i) {
    const std::size_t end = std::min(text.find_first_not_of("0123456789", i + 1), text.size());
    const bool parts = text[i] == '_' ? end > i + 1 : text[i] == ',' && end == i + 4;
    if (!parts || i == 0) digits += text[i];
  }
  return digits;
}

/// The multiplier of a suffix such as "k". 0 for an unknown suffix.
double size_of_unit(std::string_view unit) {
  if (unit.empty()) return 1;
  return unit == "k" ? 1e3 : unit == "m" ? 1e6 : unit == "b" ? 1e9 : unit == "t" ? 1e12 : 0;
}

std::string lower_case(std::string text) {
  for (char& c : text) {
    if (c >= 'A' && c <= 'Z') c = static_cast<char>(c - 'A' + 'a');
  }
  return text;
}

}  // namespace

std::optional<DType> dtype_option(const Arguments& arguments) {
  const auto given = arguments.options.find("dtype");
  if (given == arguments.options.end()) return std::nullopt;
  constexpr std::array kShort{"fp16", "bf16", "fp32", "fp64"};  // In the order of DType.
  const std::string word = lower_case(given->second);
  for (std::size_t i = 0; i < kShort.size(); ++i) {
    const auto dtype = static_cast<DType>(i);
    if (word == kShort[i] || word == to_string(dtype)) return dtype;
  }
  throw UsageError(cat("--dtype must be fp16, bf16, fp32 or fp64, not '", given->second, "'."));
}

std::string word_or(const Arguments& arguments, const std::string& name,
                    const std::string& fallback, const std::vector<std::string>& choices) {
  const auto given = arguments.options.find(name);
  if (given == arguments.options.end()) return fallback;
  std::string listed;
  for (const std::string& choice : choices) {
    if (choice == lower_case(given->second)) return choice;
    listed += cat(listed.empty() ? "" : choice == choices.back() ? " or " : ", ", choice);
  }
  throw UsageError(cat("--", name, " must be ", listed, ", not '", given->second, "'."));
}

std::int64_t count_or(const Arguments& arguments, const std::string& name, std::int64_t fallback,
                      std::int64_t most) {
  const auto given = arguments.options.find(name);
  if (given == arguments.options.end()) return fallback;
  const std::string& text = given->second;
  double value = 0;
  const std::string plain = lower_case(without_separators(text));
  const char* last = plain.data() + plain.size();
  const auto [end, error] = std::from_chars(plain.data(), last, value);
  value *= size_of_unit({end, last});
  require<UsageError>(error == std::errc{} && value >= 1 && value <= static_cast<double>(most),
                      "--", name, " must be a number from 1 to ", most, ", not '", text, "'.");
  return std::llround(value);  // 4.1 * 1e6 is a little under 4100000.
}

std::optional<std::uint64_t> size_option(const Arguments& arguments, const std::string& name) {
  const auto given = arguments.options.find(name);
  if (given == arguments.options.end()) return std::nullopt;
  const std::string plain = lower_case(without_separators(given->second));
  const char* last = plain.data() + plain.size();
  double value = 0;
  const auto [end, error] = std::from_chars(plain.data(), last, value);
  std::string unit(end, last);
  std::erase(unit, ' ');
  const std::size_t power =
      unit.empty() ? std::string::npos : std::string_view("kmgt").find(unit[0]);
  const std::string rest = unit.empty() ? "" : unit.substr(1);
  const bool is_binary = rest == "i" || rest == "ib";
  const bool has_unit = power != std::string::npos && (is_binary || rest.empty() || rest == "b");
  if (has_unit) value *= std::pow(is_binary ? 1024 : 1000, power + 1);
  require<UsageError>(error == std::errc{} && (has_unit || (unit.empty() && value == 0)) &&
                          value >= 0 && value < 1e18,
                      "--", name, " must be a size with its unit, such as 24GB or 80GiB, not '",
                      given->second, "'.");
  return std::llround(value);
}

}  // namespace halfstep::cli
