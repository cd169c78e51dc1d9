// The plan and bench commands: what a step of a given model takes in memory, and in time.
#include <halfstep/halfstep.h>
#include <unistd.h>

#include <algorithm>
#include <cmath>

#include "backend/cpu/cpu_backend.h"
#include "backend/cpu/threads.h"
#include "checkpoint/elements.h"
#include "commands.h"
#include "core/cursor.h"
#include "core/stopwatch.h"
#include "core/text.h"
#include "step/options.h"
#include "terminal.h"

namespace halfstep::cli {
namespace {

constexpr i64 kTensorElements = i64{1} << 20;

/// The model and optimizer that the options describe. Sizes are in bytes per parameter.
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
    const math::RuleInfo& info = math::rule_named(rule);
    require<UsageError>(
        format == Format{} || info.formula(info.values(hyperparameters)).can_be_low_precision, rule,
        " needs fp32 moments and a master.");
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

/// Allocates pseudo-random values of magnitude up to `size`.
std::shared_ptr<void> filled(i64 elements, DType dtype, float size, int threads) {
  auto memory = cpu::allocate_host(elements * size_of(dtype), Paging::now, threads);
  std::vector<float> values(kTensorElements);
  u32 state = 1;
  for (float& value : values) {
    state = state * 1664525U + 1013904223U;
    value = size * (static_cast<float>(state >> 8) * 0x1P-23F - 1);
  }
  for (i64 first = 0; first < elements; first += kTensorElements) {
    checkpoint::convert(values.data(), DType::float32, std::min(kTensorElements, elements - first),
                        at_offset<char>(memory.get(), first * size_of(dtype)), dtype, {});
  }
  return memory;
}

}  // namespace

std::vector<std::string> fused_rules() {
  std::vector<std::string> names;
  for (const math::RuleInfo& rule : math::rules()) {
    if (rule.update.fused) names.push_back(rule.name);
  }
  return names;
}

Result plan(const Arguments& arguments) {
  const Setup setup(arguments);
  const i64 ranks = count_or(arguments, "ranks", 1, 1 << 20);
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

Result bench(const Arguments& arguments) {
  const Setup setup(arguments);
  require<UsageError>(!math::rule_named(setup.rule).update.matrices, setup.rule,
                      " needs a matrix library, which this program lacks. Use `make bench`.");
  const i64 elements = setup.parameters;
  const DType dtype = setup.dtype;
  const double traffic = setup.traffic(setup.weight());
  const i64 steps = count_or(arguments, "steps", 10, 1'000'000);
  const auto threads = static_cast<int>(count_or(arguments, "threads", cpu::step_threads(0), 4096));
  const auto needed = static_cast<u64>(static_cast<double>(elements) * traffic / 2);
  const u64 present = static_cast<u64>(sysconf(_SC_PHYS_PAGES)) * sysconf(_SC_PAGESIZE);
  require<Error>(needed < present, elements, " parameters need ", in_bytes(needed),
                 ", and this machine has ", in_bytes(present), ".");

  const auto weights = filled(elements, dtype, 0.05F, threads);
  const auto gradients = filled(elements, dtype, 0.01F, threads);
  Group group{.hyperparameters = setup.hyperparameters, .format = setup.format};
  for (i64 first = 0; first < elements; first += kTensorElements) {
    const auto view = [&](const std::shared_ptr<void>& memory) {
      return TensorView{at_offset<char>(memory.get(), first * size_of(dtype)),
                        dtype,
                        {std::min(kTensorElements, elements - first)}};
    };
    group.parameters.push_back({"", view(weights), view(gradients)});
  }
  Optimizer optimizer({group}, {.rule = setup.rule, .max_grad_norm = 1.0, .loss_scale = 1.0});
  optimizer.step({.threads = threads});  // The first step allocates the state.
  Meter meter("Timing");
  std::vector<double> times;
  for (i64 step = 0; step < steps; ++step) {
    Stopwatch timer;
    optimizer.step({.threads = threads});
    times.push_back(timer.lap());
    meter(step + 1, steps);
  }
  std::ranges::sort(times);
  const double seconds = times[times.size() / 2];
  const double bandwidth = static_cast<double>(elements) * traffic / seconds;
  return {
      {{"parameters", elements},
       {"dtype", to_string(dtype)},
       {"cpu", backends().cpu},
       {"threads", threads},
       {"steps", steps},
       {"seconds", seconds},
       {"bytes_per_second", bandwidth}},
      cat(elements, " parameters in ", setup.describe(), ", with clipping; ", backends().cpu,
          ", threads: ", threads, "\n", fixed(1e3 * seconds, 2), " ms a step (median of ", steps,
          "), ", fixed(bandwidth / 1e9, 1), " GB/s at ", traffic, " bytes a parameter\n")};
}

}  // namespace halfstep::cli
