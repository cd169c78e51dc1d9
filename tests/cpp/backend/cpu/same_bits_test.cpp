// Same gradients, same bits: on every kernel table, thread count and floating-point mode.
#include "math/formulas.h"
#include "support/float_modes.h"
#include "support/rig.h"

namespace halfstep::test {
namespace {

/// The exponents of a dtype's finite values, as far as float32 has them.
std::pair<int, int> exponents(DType dtype) {
  return dtype == DType::float16 ? std::pair(-25, 14) : std::pair(-150, 126);
}

/// All 16 pairs of dtypes, with lengths that end inside a vector, a block and a chunk.
std::vector<HostParameter> awkward_parameters() {
  Random random(7);
  const Values oddities{0.0, -0.0, 65504, -65504, 0x1.fffffeP127, kInf, -kInf, kNan};
  std::vector<HostParameter> all;
  for (const DType weight : kFloatingTypes) {
    for (const DType gradient : kFloatingTypes) {
      const auto add = [&](const Values& weights, int low, int high) {
        all.emplace_back(weight, weights, gradient, random.spread(weights.size(), low, high));
      };
      for (const std::size_t count : {1, 31, 4096 + 53}) add(random.uniform(count), -12, 0);
      const auto [least, most] = exponents(weight);
      const Values extreme = joined(joined(oddities, random.spread(299, least, most)), oddities);
      const auto [low, high] = exponents(gradient);
      add(extreme, low, high);
      add(extreme, low, low / 3);
    }
  }
  constexpr std::size_t kTwoChunks = 9 * 4096 + 5;
  all.emplace_back(DType::bfloat16, random.uniform(kTwoChunks), DType::bfloat16,
                   random.spread(kTwoChunks, -30, 0));
  return all;
}

struct Outcome {
  std::vector<HostParameter> parameters;
  Values norms{};
};

/// Each parameter is clipped alone, so that the huge ones do not hide the others.
Outcome run(Outcome outcome, const cpu::Kernels& kernels, const Conditions& conditions, double p) {
  Rig rig(kernels);
  rig.threads = conditions.threads;
  rig.settings.norm_type = p;
  rig.settings.max_norm = 0.7;
  rig.settings.grad_multiplier = 0.3;
  rig.settings.clip_per_group = true;
  i32 group = 0;
  for (auto& parameter : outcome.parameters) rig.add(parameter, {.group = group++});
  const Under under(conditions);
  for (int step = 0; step < 2; ++step) {
    const StepRecord& record = rig.step();
    EXPECT_EQ(record.decision.verdict, math::Verdict::update);
    outcome.norms.push_back(record.decision.norm);
    for (const auto& decided : record.groups) outcome.norms.push_back(decided.norm);
  }
  EXPECT_TRUE(under.in_force()) << "The caller's mode was not put back.";
  return outcome;
}

class SameBits : public testing::TestWithParam<double> {};

INSTANTIATE_TEST_SUITE_P(Norm, SameBits, testing::Values(1, 2, 3, kInf),
                         testing::PrintToStringParamName());

TEST_P(SameBits, OnEveryInstructionSetThreadCountAndFloatMode) {
  const Outcome start{awkward_parameters()};
  const Outcome expected = run(start, cpu::kernels_baseline, kConditions[0], GetParam());
  for (const cpu::Kernels* kernels : kernel_tables()) {
    for (const Conditions& conditions : kConditions) {
      SCOPED_TRACE(std::string(kernels->name) + ", " + conditions.name);
      const Outcome actual = run(start, *kernels, conditions, GetParam());
      ASSERT_TRUE(same(actual.norms, expected.norms));
      for (std::size_t i = 0; i < actual.parameters.size(); ++i) {
        const HostParameter& p = actual.parameters[i];
        ASSERT_TRUE(p == expected.parameters[i]) << "parameter " << i << ": " << to_string(p.dtype)
                                                 << " with " << to_string(p.gradient_dtype);
      }
    }
  }
}

TEST(Formulas, GiveTheSameBitsOnEveryInstructionSetForExtremeValues) {
  const Hyperparameters settings{.coupled_decay = true, .momentum = 0.9, .nesterov = true};
  for (const HostParameter& start : awkward_parameters()) {
    if (start.count > 1000) continue;
    for (int formula = 1; formula < math::Formulas::kCount; ++formula) {
      const auto updated = [&](const cpu::Kernels& kernels) {
        HostParameter p = start;
        for (const i64 step : {1, 2}) p.update(kernels, settings, step, formula);
        Values all = joined(decode(p.dtype, p.weight), p.masters());
        for (const Bytes* moment : {&p.exp_avg, &p.exp_avg_sq, &p.max_exp_avg_sq}) {
          all = joined(all, decode(real_dtype(p.dtype), *moment));
        }
        return all;
      };
      const Values expected = updated(cpu::kernels_baseline);
      for (const cpu::Kernels* kernels : kernel_tables()) {
        ASSERT_TRUE(same(updated(*kernels), expected)) << kernels->name << ", " << formula;
      }
    }
  }
}

}  // namespace
}  // namespace halfstep::test
