// The low-precision formats give the same bits on every kernel table, thread count and
// floating-point mode.
#include <cmath>

#include "math/formulas.h"
#include "support/float_modes.h"
#include "support/rig.h"
#include "support/target.h"

namespace halfstep::test {
namespace {

/// A parameter whose moments have just the room that its format needs.
struct LowPrecisionParameter {
  LowPrecisionParameter(HostParameter given, const Format& chosen)
      : p(std::move(given)), format(chosen) {
    p.exp_avg = p.exp_avg_sq = Bytes(p.count * size_of(moment_dtype(p.dtype, format.moments)));
    if (format.moments == Moments::eight_bit) scales.fill(Bytes(2 * divide_up(p.count, 32)));
  }

  void join(Rig& rig, int formula, i32 group) {
    const auto data = [](Bytes& bytes) -> void* { return bytes.empty() ? nullptr : bytes.data(); };
    rig.add({.count = p.count,
             .weight = {.data = p.weight.data(), .dtype = p.dtype, .present = true},
             .extra = format.master_weights ? data(p.extra) : nullptr,
             .moments = {p.exp_avg.data(), p.exp_avg_sq.data(), p.max_exp_avg_sq.data()},
             .group = group,
             .formula = static_cast<std::uint8_t>(formula),
             .low_precision = true,
             .format = format.moments,
             .scales = {data(scales[0]), data(scales[1]), data(scales[2])},
             .key = 5},
            {.data = p.gradient.data(), .dtype = p.gradient_dtype, .present = true});
  }

  bool operator==(const LowPrecisionParameter&) const = default;

  HostParameter p;
  Format format;
  std::array<Bytes, 3> scales{};
};

/// Lengths that end inside a vector, a group and a tile, and values from zero to the extremes.
std::vector<LowPrecisionParameter> low_precision_parameters() {
  Random random(8);
  std::vector<LowPrecisionParameter> all;
  for (const Format& format : kLowPrecisionFormats) {
    for (const DType weight : {DType::bfloat16, DType::float16, DType::float32}) {
      if (!format.master_weights && weight != DType::bfloat16) continue;
      for (const DType gradient : kFloatingTypes) {
        const auto add = [&](const Values& weights, const Values& gradients) {
          all.emplace_back(HostParameter(weight, weights, gradient, gradients), format);
        };
        for (const int count : {1, 549, 2048 + 33})
          add(random.uniform(count), random.spread(count, -24, 0));
        const Values extreme = joined({0.0, -0.0, 65504}, random.spread(97, -150, 14));
        add(extreme, random.spread(100, -150, gradient == DType::float16 ? 14 : 126));
        add(extreme, joined(Values(40), random.spread(60, -150, -50)));
      }
    }
  }
  return all;
}

std::vector<LowPrecisionParameter> stepped(std::vector<LowPrecisionParameter> all,
                                           const cpu::Kernels& kernels,
                                           const Conditions& conditions, int formula) {
  Rig rig(kernels);
  rig.threads = conditions.threads;
  rig.hyperparameters = {.lr = 0.01, .coupled_decay = formula > 0, .momentum = 0.9};
  rig.settings.max_norm = 0.7;
  rig.settings.clip_per_group = true;
  i32 group = 0;
  for (LowPrecisionParameter& parameter : all) parameter.join(rig, formula, group++);
  const Under under(conditions);
  for (int t = 0; t < 3; ++t) EXPECT_EQ(rig.step().decision.verdict, math::Verdict::update);
  return all;
}

TEST(LowPrecision, EveryFormatAndFormulaHasTheSameBitsOnEveryInstructionSet) {
  const auto start = low_precision_parameters();
  std::vector<int> formulas;
  math::Formulas::for_each([&]<class Rule>(Rule, int formula) {
    if (math::kCanBeLowPrecision<Rule>) formulas.push_back(formula);
  });
  for (const int formula : formulas) {
    const auto expected = stepped(start, cpu::kernels_baseline, kConditions[0], formula);
    EXPECT_FALSE(expected[1] == start[1]);
    for (const cpu::Kernels* kernels : kernel_tables()) {
      const auto actual = stepped(start, *kernels, kConditions[0], formula);
      for (std::size_t i = 0; i < actual.size(); ++i) {
        ASSERT_TRUE(actual[i] == expected[i]) << kernels->name << ", " << formula << ", " << i;
      }
    }
  }
}

TEST(LowPrecision, ExtremeWeightsWithRemaindersMoveAsInTheExactFormat) {
  Random random(10);
  const Values odd{0.0, -0.0, kInf, -kInf, kNan, 0x1.feP127, -0x1.feP127, 0x1P-133};
  Values weights;
  for (int i = 0; i < 20; ++i) weights = joined(joined(weights, odd), random.spread(5, -130, 126));
  HostParameter start(DType::bfloat16, weights, DType::bfloat16, random.uniform(weights.size()));
  for (std::byte& byte : start.extra) byte = static_cast<std::byte>(random.bits());
  for (const cpu::Kernels* kernels : kernel_tables()) {
    // The second rate takes the largest weights past the largest bfloat16.
    for (const double lr : {0.01, 0x1.8P119}) {
      const auto moved = [&](const auto& join) {
        Rig rig(*kernels);
        rig.hyperparameters = {.lr = lr, .weight_decay = 0};
        join(rig);
        EXPECT_EQ(rig.step().decision.verdict, math::Verdict::update);
      };
      HostParameter exact = start;
      moved([&](Rig& rig) { rig.add(exact, {}); });
      LowPrecisionParameter low(start, {.moments = Moments::bf16});
      moved([&](Rig& rig) { low.join(rig, 0, 0); });
      EXPECT_TRUE(low.p.weight == exact.weight && low.p.extra == exact.extra) << kernels->name;

      LowPrecisionParameter bare(start, {.moments = Moments::bf16, .master_weights = false});
      moved([&](Rig& rig) { bare.join(rig, 0, 0); });
      const Values after = decode(DType::bfloat16, bare.p.weight);
      for (std::size_t i = 0; i < weights.size(); ++i) {
        ASSERT_EQ(std::isinf(after[i]), std::isinf(weights[i])) << i;
        ASSERT_EQ(std::isnan(after[i]), std::isnan(weights[i])) << i;
      }
    }
  }
}

TEST(LowPrecision, ThreadsAndFloatModesChangeNoBit) {
  constexpr std::size_t kCount = 2 * kChunk + 37;
  Random random(9);
  const HostParameter p(DType::bfloat16, random.uniform(kCount), DType::bfloat16,
                        random.spread(kCount, -80, 0));
  std::vector<LowPrecisionParameter> start;
  start.reserve(kLowPrecisionFormats.size());
  for (const Format& format : kLowPrecisionFormats) start.emplace_back(p, format);
  const auto expected = stepped(start, cpu::kernels_baseline, kConditions[0], 0);
  for (const Conditions& conditions : kConditions) {
    EXPECT_TRUE(stepped(start, *kernel_tables().front(), conditions, 0) == expected)
        << conditions.name;
  }
}

}  // namespace
}  // namespace halfstep::test
