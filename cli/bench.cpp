// The bench command: how long a step of a given model takes on this processor.
#include <halfstep/halfstep.h>
#include <unistd.h>

#include <algorithm>

#include "backend/cpu/cpu_backend.h"
#include "backend/cpu/threads.h"
#include "checkpoint/elements.h"
#include "commands.h"
#include "core/cursor.h"
#include "core/stopwatch.h"
#include "core/text.h"
#include "setup.h"
#include "terminal.h"

namespace halfstep::cli {
namespace {

constexpr i64 kTensorElements = i64{1} << 20;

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
