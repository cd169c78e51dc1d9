// Short sequences worked out from each policy's rules. The Python tests replay other libraries'
// traces.
#include <string_view>

#include "support/target.h"

namespace halfstep::test {
namespace {

using enum ScalePolicy;

/// The scale after each step, where 'x' is an overflow and '.' a clean step.
Values trace(DynamicLossScale scale, std::string_view steps) {
  Values scales;
  for (const char step : steps) {
    scale.update(step == 'x');
    scales.push_back(scale.scale());
  }
  return scales;
}

DynamicLossScale from_16(LossScaleSettings settings) {
  settings.init_scale = 16;
  settings.growth_interval = 2;
  return DynamicLossScale(settings);
}

TEST(LossScale, EachPolicyHasItsPeersNameAndDefaults) {
  struct Case {
    const char* name;
    double scale;
    std::int64_t interval;
  };
  for (const auto& expected : {Case{"torch", 0x1P16, 2000}, Case{"deepspeed_fp16", 0x1P16, 1000},
                               Case{"deepspeed", 0x1P16, 1000}, Case{"megatron", 0x1P32, 1000},
                               Case{"internlm", 0x1P16, 1000}}) {
    const DynamicLossScale scale({.policy = scale_policy(expected.name)});
    EXPECT_EQ(to_string(scale.settings().policy), expected.name);
    EXPECT_EQ(scale.scale(), expected.scale);
    EXPECT_EQ(scale.inv_scale(), 1 / expected.scale);
    EXPECT_EQ(scale.settings().growth_interval, expected.interval);
  }
}

TEST(LossScale, TorchCutsAtEveryOverflowAndHasNoFloor) {
  EXPECT_EQ(trace(from_16({}), "...x..xxxxxx"),
            (Values{16, 32, 32, 16, 16, 32, 16, 8, 4, 2, 1, 0.5}));
}

TEST(LossScale, TorchDropsAGrowthThatWouldOverflow) {
  const DynamicLossScale scale({.init_scale = 0x1P126, .growth_interval = 1});
  EXPECT_EQ(trace(scale, ".."), (Values{0x1P127, 0x1P127}));
}

TEST(LossScale, DeepSpeedFp16GrowsOneStepLateAndStaysAtItsFloor) {
  EXPECT_EQ(trace(from_16({.policy = deepspeed_fp16, .min_scale = 16}), ".....xxx"),
            (Values{16, 16, 32, 32, 64, 32, 16, 16}));
}

TEST(LossScale, DeepSpeedRefillsItsHysteresisAtGrowthOrIfAskedOnAnyCleanStep) {
  EXPECT_EQ(trace(from_16({.policy = deepspeed}), "x.x...xx"),
            (Values{16, 16, 8, 8, 8, 16, 16, 8}));
  EXPECT_EQ(trace(from_16({.policy = deepspeed, .consecutive_hysteresis = true}), "x.x.xx"),
            (Values{16, 16, 16, 16, 16, 8}));
}

TEST(LossScale, DeepSpeedThrowsAtItsFloorAndChangesNothing) {
  DynamicLossScale scale = from_16({.policy = deepspeed, .min_scale = 16});
  scale.update(true);
  scale.update(false);
  const LossScaleState before = scale.state();
  EXPECT_THROW(scale.update(true), NonFiniteError);
  EXPECT_EQ(scale.state(), before);
}

TEST(LossScale, MegatronCountsEveryOverflowSinceTheLastGrowth) {
  EXPECT_EQ(trace(from_16({.policy = megatron}), "x.x.x..xx"),
            (Values{16, 16, 8, 8, 4, 4, 8, 8, 4}));
}

TEST(LossScale, InternLmRefillsItsHysteresisAtACappedGrowth) {
  EXPECT_EQ(trace(from_16({.policy = internlm, .max_scale = 24}), "..x..xx"),
            (Values{16, 24, 24, 24, 24, 24, 12}));
}

TEST(LossScale, ACopyMadeFromSettingsAndStateContinuesAlike) {
  DynamicLossScale scale = from_16({.policy = megatron, .growth_factor = 1.7});
  scale.update(true);
  scale.update(false);
  const DynamicLossScale resumed(scale.settings(), scale.state());
  for (const char* steps : {"x..", "..x"}) EXPECT_EQ(trace(resumed, steps), trace(scale, steps));
}

TEST(LossScale, ASettingOutOfRangeIsRefusedByName) {
  const std::vector<std::pair<std::string, LossScaleSettings>> cases{
      {"init_scale", {.init_scale = 0}},         {"init_scale", {.init_scale = kNan}},
      {"growth_factor", {.growth_factor = 1}},   {"backoff_factor", {.backoff_factor = 0}},
      {"backoff_factor", {.backoff_factor = 1}}, {"growth_interval", {.growth_interval = 0}},
      {"hysteresis", {.hysteresis = -1}},        {"max_scale", {.min_scale = 4, .max_scale = 2}}};
  for (const auto& bad : cases) {
    const auto make = [&] { std::ignore = DynamicLossScale(bad.second); };
    EXPECT_TRUE(contains(error_from<ArgumentError>(make), {bad.first}));
  }
  EXPECT_TRUE(contains(error_from<ArgumentError>([] { scale_policy("apex"); }), {"apex", "torch"}));
}

}  // namespace
}  // namespace halfstep::test
