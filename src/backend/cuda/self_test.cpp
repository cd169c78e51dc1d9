// Checks the kernels on this GPU against the CPU back end.
#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <random>
#include <vector>

#include "backend/cpu/cpu_backend.h"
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
    Case{DType::bfloat16, DType::bfloat16, math::kBlock + 77, 0, 1, {Moments::eight_bit, false}},
    Case{DType::bfloat16, DType::bfloat16, 300, 0, 1, {Moments::bf16}},
    Case{DType::bfloat16, DType::float32, 203, 0, 2, {Moments::fp32, false}},
    Case{DType::float16, DType::float16, 203, 1, 1, {Moments::eight_bit}},
    Case{DType::float32, DType::float32, 101, 0, 1, {Moments::bf16}}};

const Hyperparameters kHyperparameters{.lr = 1e-2, .beta2 = 0.95, .momentum = 0.9};

/// All of the test's tensors at fixed offsets from `base`, so that two sides compare as bytes.
struct Scene {
  explicit Scene(void* base) {
    Cursor cursor;
    const auto take = [&](i64 count, std::size_t size) -> void* {
      // NOLINTNEXTLINE(*-int-to-ptr): with a null base, only the size is wanted.
      return reinterpret_cast<void*>(reinterpret_cast<u64>(base) + cursor.take(count * size));
    };
    for (const Case& c : kCases) {
      const std::size_t real = size_of(moment_dtype(c.weight, c.format.moments));
      const bool has_extra = c.format.master_weights && extra_dtype(c.weight);
      segments.push_back(
          {.count = c.count,
           .weight = {take(c.count, size_of(c.weight)), kContiguous, c.weight, true},
           .extra = has_extra ? take(c.count, extra_size(c.weight)) : nullptr,
           .moments = {take(c.count, real), take(c.count, real), take(c.count, real)},
           .step = static_cast<double*>(take(1, sizeof(double))),
           .group = static_cast<i32>(segments.size()),
           .low_precision = c.format != Format{},
           .format = c.format.moments,
           .key = segments.size()});
      for (void*& scales : segments.back().scales) {
        if (c.format.moments != Moments::eight_bit) break;
        scales = take(divide_up(c.count, math::kGroup), sizeof(u16));
      }
      Operand gradient{take(c.count * c.stride + c.shift, size_of(c.gradient)), kContiguous,
                       c.gradient, true};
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
                                 .clip_per_group = false},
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

bool same(const StepRecord& a, const StepRecord& b) {
  const auto same_faults = [](const math::Faults& x, const math::Faults& y) {
    return x.nans == y.nans && x.infs == y.infs && x.too_large == y.too_large;
  };
  return a.decision.verdict == b.decision.verdict &&
         (a.decision.norm == b.decision.norm ||
          (std::isnan(a.decision.norm) && std::isnan(b.decision.norm))) &&
         std::ranges::equal(a.faults, b.faults, same_faults);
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
    require<Error>(same(ours, theirs) && found == expected, "The self-test failed on ", device,
                   ": in ", what, ", the GPU's norm is ", ours.decision.norm, " and the CPU's ",
                   theirs.decision.norm, ", and their weights and state ",
                   found == expected ? "agree" : "differ", ". halfstep will not train there. ",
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
