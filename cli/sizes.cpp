// The plan command, and the arithmetic that bench shares with it.
#include "sizes.h"

#include <cmath>

#include "core/text.h"
#include "step/formats.h"
#include "terminal.h"

namespace halfstep::cli {
namespace {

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

}  // namespace

std::vector<std::string> fused_rules() {
  std::vector<std::string> names;
  for (const math::RuleInfo& rule : math::rules()) {
    if (rule.update.fused) names.push_back(rule.name);
  }
  return names;
}

i64 option_or(const Arguments& arguments, const std::string& name, i64 fallback, i64 most) {
  const auto given = arguments.options.find(name);
  return given == arguments.options.end() ? fallback : count_in(name, given->second, most);
}

Setup::Setup(const Arguments& arguments)
    : parameters(option_or(arguments, "parameters", 124'000'000, i64{1} << 48)),
      rule(word_or(arguments, "rule", "adamw", fused_rules())),
      format{moments_named(word_or(arguments, "moments", "fp32", {"fp32", "bf16", "8bit"})),
             word_or(arguments, "master", "yes", {"yes", "no"}) == "yes"} {
  if (const auto named = arguments.options.find("dtype"); named != arguments.options.end()) {
    dtype = dtype_named(named->second);
  }
  require<UsageError>(format.master_weights || dtype != DType::float16, "fp16 needs a master.");
  require<UsageError>(format.moments == Moments::fp32 || dtype != DType::float64,
                      "fp64 has no low-precision moments.");
}

double Setup::weight() const { return static_cast<double>(size_of(dtype)); }

double Setup::master() const {
  const auto extra = master_dtype(dtype, format, math::rule_named(rule));
  return extra ? static_cast<double>(size_of(*extra)) : 0;
}

double Setup::moments() const {
  const double scale = format.moments == Moments::eight_bit ? 2.0 / math::kGroup : 0;
  return (static_cast<double>(size_of(moment_dtype(dtype, format.moments))) + scale) *
         static_cast<double>(moment_names(rule, hyperparameters).size());
}

double Setup::traffic(double gradient) const {
  return 2 * (gradient + weight() + master() + moments());
}

std::string Setup::describe() const {
  return cat(dtype, ", ", rule, " with ", format.moments, " moments",
             format.master_weights ? "" : " and no master");
}

Result plan(const Arguments& arguments) {
  const Setup setup(arguments);
  const i64 ranks = option_or(arguments, "ranks", 1, 1 << 20);
  const int stage = std::stoi(word_or(arguments, "zero", "0", {"0", "1", "2"}));
  const bool sharded = stage > 0 && ranks > 1;
  const double share = sharded ? 1 / static_cast<double>(ranks) : 1;
  // ZeRO sums its shard of the gradients in the masters' type.
  const double mean = sharded ? static_cast<double>(size_of(real_dtype(setup.dtype))) : 0;
  const double gradients = (sharded && stage == 2 ? 0 : setup.weight()) + mean * share;
  const double state = (setup.master() + setup.moments()) * share;
  const double others = 1 - 1 / static_cast<double>(ranks);

  Result result{{{"parameters", setup.parameters}, {"ranks", ranks}, {"zero", stage}},
                cat(setup.parameters, " parameters in ", setup.describe(), "; ranks: ", ranks,
                    ", zero: ", stage, "\n\n")};
  std::vector<std::vector<std::string>> rows{{"on each rank", "size", "bytes a parameter"}};
  const auto add = [&](const char* key, const char* title, double each) {
    const auto bytes = static_cast<u64>(std::llround(each * static_cast<double>(setup.parameters)));
    result.json[key] = bytes;
    rows.push_back({title, in_bytes(bytes), fixed(each, 2)});
  };
  add("weights", "weights", setup.weight());
  add("gradients", "gradients", gradients);
  add("masters", "masters", setup.master() * share);
  add("moments", "moments", setup.moments() * share);
  add("total", "total", setup.weight() + gradients + state);
  add("moved", "moved in memory by a step", setup.traffic(sharded ? mean : setup.weight()) * share);
  add("sent", "sent to other ranks in a step", 2 * setup.weight() * others);
  result.text += table(rows);
  return result;
}

}  // namespace halfstep::cli
