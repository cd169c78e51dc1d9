// Checks the kernels on this GPU against the CPU back end.
#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <random>
#include <vector>

#include "backend/cpu/cpu_backend.h"
#include "backend/cuda/difference.h"
#include "backend/cuda/gpu_backend.h"
#include "core/cursor.h"
#include "core/text.h"
#include "math/rule_table.h"

namespace halfstep::cuda {
namespace {

struct Case {
  DType weight;
  DType gradient;
  i64 count;
  i64 shift;   // The gradient's offset from alignment, in elements.
  i64 stride;  // The gradient's stride.
  Format format{};
};

// The cases cover wide loads, several chunks, tails, an unaligned and a strided gradient, every
// dtype and every format.
constexpr std::array kCases{
    Case{DType::bfloat16, DType::bfloat16, kChunk + math::kBlock + 77, 0, 1},
    Case{DType::float16, DType::float16, math::kBlock + 203, 0, 1},
    Case{DType::float32, DType::float32, 1001, 0, 1},
    Case{DType::float64, DType::float64, 301, 0, 1},
    Case{DType::float16, DType::bfloat16, 700, 1, 1},
    Case{DType::bfloat16, DType::float32, 500, 0, 2},
    Case{DType::bfloat16, DType::bfloat16, 130, 0, 1},
    Case{DType::bfloat16, DType::bfloat16, 131, 0, 1},
    Case{DType::bfloat16, DType::bfloat16, math::kBlock + 77, 0, 1, {Moments::eight_bit, false}},
    Case{DType::bfloat16, DType::bfloat16, 300, 0, 1, {Moments::bf16}},
    Case{DType::bfloat16, DType::float32, 203, 0, 2, {Moments::fp32, false}},
    Case{DType::float16, DType::float16, 259, 1, 1, {Moments::eight_bit}},
    Case{DType::bfloat16, DType::float32, 256, 0, 1, {Moments::eight_bit}},
    Case{DType::float32, DType::float32, 256, 0, 1, {Moments::eight_bit}},
    Case{DType::float32, DType::float32, 257, 0, 1, {Moments::bf16}}};

const Hyperparameters kHyperparameters{.lr = 1e-2, .beta2 = 0.95, .momentum = 0.9};

/// All of the test's tensors at fixed offsets from `base`, so that two sides compare as bytes.
struct Scene {
  explicit Scene(void* base) {
    Cursor cursor;
    for (const Case& c : kCases) {
      const std::string tensor =
          cat("tensor ", segments.size(), " (", c.weight, " weights, ", c.gradient, " gradients, ",
              c.format.moments, " moments", c.format.master_weights ? ")" : ", no master)");
      const auto take = [&](const char* what, i64 count, std::size_t size) -> void* {
        arrays.push_back(
            {cat("the ", what, " of ", tensor), cursor.take(count * size), size, count});
        // NOLINTNEXTLINE(*-int-to-ptr): with a null base, only the size is wanted.
        return reinterpret_cast<void*>(reinterpret_cast<u64>(base) + arrays.back().offset);
      };
      const std::size_t real = size_of(moment_dtype(c.weight, c.format.moments));
      const bool has_extra = c.format.master_weights && extra_dtype(c.weight);
      segments.push_back(
          {.count = c.count,
           .weight = {take("weights", c.count, size_of(c.weight)), kContiguous, c.weight, true},
           .extra = has_extra ? take("masters", c.count, extra_size(c.weight)) : nullptr,
           .moments = {take("first moment", c.count, real), take("second moment", c.count, real),
                       take("third moment", c.count, real)},
           .step = static_cast<double*>(take("step count", 1, sizeof(double))),
           .group = static_cast<i32>(segments.size()),
           .low_precision = c.format != Format{},
           .format = c.format.moments,
           .key = segments.size(),
           .average = take("average", c.count, size_of(real_dtype(c.weight)))});
      constexpr std::array kScales{"first moment's scales", "second moment's scales",
                                   "third moment's scales"};
      for (std::size_t m = 0; m < kScales.size() && c.format.moments == Moments::eight_bit; ++m) {
        segments.back().scales[m] = take(kScales[m], divide_up(c.count, math::kGroup), sizeof(u16));
      }
      Operand gradient{take("gradient", c.count * c.stride + c.shift, size_of(c.gradient)),
                       kContiguous, c.gradient, true};
      gradient.data = at_offset<char>(gradient.data, c.shift * size_of(c.gradient));
      if (c.stride != 1) {
        gradient.strided = static_cast<i32>(layouts.size());
        layouts.push_back({1, {c.count}, {c.stride}});
      }
      gradients.push_back(gradient);
    }
    bytes = cursor.end();
  }

  StepRecord step(Backend& backend, double norm_type) const {
    const Work work{.settings = {.max_norm = 1,
                                 .norm_type = norm_type,
                                 .grad_multiplier = 0.7,
                                 .max_skipped_steps = 100,
                                 .groups = static_cast<i32>(group_settings.size()),
                                 .ranks = 1,
                                 .rank = 0,
                                 .clip_per_group = false,
                                 .averages = true},
                    .group_settings = group_settings,
                    .segments = segments,
                    .layouts = layouts,
                    .revision = revision,
                    .gradients = gradients,
                    .header = {.has_gradients = true},
                    .threads = 1};
    backend.measure(work);
    backend.decide(work);
    backend.update(work);
    return backend.record(0);
  }

  /// The cases take the formulas that suit their formats in turn.
  void use_other_rules() {
    for (std::size_t i = 0; i < kCases.size(); ++i) {
      std::vector<std::pair<const math::RuleInfo*, int>> suitable;
      for (const math::RuleInfo& rule : math::rules()) {
        for (const math::FormulaInfo& formula : rule.formulas) {
          if (segments[i].low_precision && !formula.can_be_low_precision) continue;
          if (!segments[i].low_precision && rule.update.matrices) continue;  // See launch_update.
          suitable.emplace_back(&rule, formula.number);
        }
      }
      const auto [rule, formula] = suitable[(i + 1) % suitable.size()];
      segments[i].formula = static_cast<std::uint8_t>(formula);
      group_settings[i] = rule->values(kHyperparameters);
    }
    ++revision;
  }

  std::vector<math::Settings> group_settings{kCases.size(),
                                             math::rule_named("adamw").values(kHyperparameters)};
  std::vector<Segment> segments;
  std::vector<Operand> gradients;
  std::vector<StridedLayout> layouts;
  std::vector<NamedArray> arrays;
  std::size_t bytes = 0;
  u64 revision = 1;
};

/// Values over 24 binades, so that the order of a sum shows, and float16 has subnormals.
void fill(const Operand& tensor, i64 count, std::minstd_rand& random) {
  math::with_element(tensor.dtype, [&]<class T>(T) {
    for (i64 i = 0; i < count; ++i) {
      const auto draw = static_cast<u32>(random());
      const u32 bits = draw << 31 | (104 + (draw >> 1) % 24) << 23 | draw >> 8;
      T* element = static_cast<T*>(tensor.data) + i;
      if constexpr (std::is_same_v<T, math::BFloat>) {
        element->bits = static_cast<u16>(bits >> 16);
      } else if constexpr (std::is_same_v<T, math::Half>) {
        math::Lanes<float>::store(element, bit_cast<float>(bits));
      } else {
        *element = bit_cast<float>(bits);
      }
    }
  });
}

/// Describes the first difference between the GPU's record and the CPU's. Empty if there is none.
std::string difference_of(const StepRecord& gpu, const StepRecord& cpu) {
  const double norm = gpu.decision.norm;
  if (norm != cpu.decision.norm && !(std::isnan(norm) && std::isnan(cpu.decision.norm))) {
    return cat("the GPU's norm is ", norm, " and the CPU's ", cpu.decision.norm);
  }
  if (gpu.decision.verdict != cpu.decision.verdict) return "only one of GPU and CPU skips the step";
  const auto counts = [](const math::Faults& faults) {
    return cat(faults.nans, " NaN, ", faults.infs, " infinite and ", faults.too_large,
               " too large");
  };
  for (std::size_t i = 0; i < cpu.faults.size(); ++i) {
    if (counts(gpu.faults.at(i)) == counts(cpu.faults[i])) continue;
    return cat("the gradient of tensor ", i, " has ", counts(gpu.faults[i]),
               " elements on the GPU, and ", counts(cpu.faults[i]), " on the CPU");
  }
  return {};
}

}  // namespace

void self_test(Device device) {
  const DeviceScope scope(device.index);
  const std::size_t bytes = Scene(nullptr).bytes;
  std::vector<char> expected(bytes);
  std::vector<char> found(bytes);
  Scene host(expected.data());
  std::minstd_rand random;
  for (std::size_t i = 0; i < kCases.size(); ++i) {
    fill(host.segments[i].weight, kCases[i].count, random);
    fill(host.gradients[i], kCases[i].count * kCases[i].stride, random);
  }

  const auto memory = allocate_device(bytes);
  Scene gpu(memory.get());
  Queue copies(device, {});
  const auto cpu_backend = cpu::make_backend(*cpu::available_kernels().front());
  GpuBackend gpu_backend(device, {});

  const auto compare = [&](const char* what, double norm_type) {
    copies.upload(memory.get(), expected.data(), bytes);
    const StepRecord theirs = host.step(*cpu_backend, norm_type);
    const StepRecord ours = gpu.step(gpu_backend, norm_type);
    copies.download(found.data(), memory.get(), bytes);
    const std::string record = difference_of(ours, theirs);
    const std::string state = first_difference(host.arrays, found, expected);
    require<Error>(record.empty() && state.empty(), "The self-test failed on ", device, ": in ",
                   what, ", ", record, record.empty() || state.empty() ? "" : ", and ", state,
                   ". halfstep will not train there. ",
                   "Please report this with the card's name and the versions of driver and nvcc.");
  };
  compare("a first step", 2);
  compare("a step with the 3-norm", 3);
  host.use_other_rules();
  gpu.use_other_rules();
  compare("a step with other rules", 2);
  // Only now does the measure kernel for plain tensors run, which is the one that most runs use.
  for (Scene* scene : {&host, &gpu}) {
    for (Operand& gradient : scene->gradients) gradient.present = is_plain(gradient);
  }
  compare("a step of plain tensors", 2);
  for (const std::size_t i : {std::size_t{2}, kCases.size() - 1}) {
    static_cast<float*>(host.gradients[i].data)[kCases[i].count - 1] =
        std::numeric_limits<float>::quiet_NaN();
  }
  compare("a step with a NaN", 2);
}

}  // namespace halfstep::cuda
