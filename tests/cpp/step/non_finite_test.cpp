// Skipped steps: what causes them, what they leave alone, and when they end the run.
#include <cmath>

#include "support/target.h"

namespace halfstep::test {
namespace {

using enum DType;

/// Each tensor at fault, with its counts of NaNs, infinities and elements too large.
std::string faults_of(const Report& report) {
  std::string text;
  for (const NonFinite& found : report.non_finite) {
    text += found.name + ":" + std::to_string(found.nans) + "," + std::to_string(found.infs) + "," +
            std::to_string(found.too_large) + ";";
  }
  return text;
}

struct Ending {
  int step = 0;
  std::string message{};
};

/// Steps until NonFiniteError, without reading a report.
Ending run_to_error(Optimizer& optimizer, int most_steps) {
  for (int t = 1; t <= most_steps; ++t) {
    const std::string message = error_from<NonFiniteError>([&] {
      std::ignore = optimizer.begin_backward();
      optimizer.step();
    });
    if (!message.empty()) return {t, message};
  }
  return {};
}

TEST_P(Api, OneNonFiniteElementAnywhereSkipsTheStepAndIsNamed) {
  constexpr std::int64_t kCount = 4096 + 37;
  for (const DType dtype : kFloatingTypes) {
    for (const Options& options :
         {Options{.loss_scale = 1.0}, Options{.max_grad_norm = 1, .loss_scale = 1.0},
          Options{.max_grad_norm = 1, .norm_type = 3, .loss_scale = 8.0},
          Options{.max_grad_norm = 1, .norm_type = kInf}}) {
      const Param good = param("good", bfloat16, {1, 2}, {1, 1});
      const Param bad = param("bad", dtype, Values(kCount, 1), Values(kCount, 0.5));
      Optimizer optimizer = build({good, bad}, {}, options);
      step(optimizer);
      const Values before = snapshot(optimizer);
      for (const std::int64_t position : Sizes{0, 4095, kCount - 5, kCount - 1}) {
        const Buffer element = bad.gradient.strided({}, {}, position);
        for (const double poison : {kNan, kInf, -kInf}) {
          SCOPED_TRACE(testing::Message() << to_string(dtype) << " " << poison << " " << position);
          element.fill(poison);
          const Report report = step(optimizer);
          ASSERT_TRUE(report.skipped);
          ASSERT_EQ(report.reason, SkipReason::non_finite);
          ASSERT_TRUE(same({report.grad_norm}, {std::abs(poison)}));
          ASSERT_EQ(faults_of(report), std::isnan(poison) ? "bad:1,0,0;" : "bad:0,1,0;");
        }
        element.fill(0.5);
      }
      ASSERT_TRUE(same(snapshot(optimizer), before));
    }
  }
}

TEST_P(Api, OppositeInfinitiesDoNotCancelAndEveryFaultIsCounted) {
  const Param a = param("a", bfloat16, Values(3), {kInf, 1, -kInf});
  const Param b = param("b", float32, Values(70000), Values(70000, kNan));
  Optimizer optimizer = build({a, b});
  EXPECT_EQ(faults_of(step(optimizer, {.threads = 3})), "a:0,2,0;b:70000,0,0;");
}

TEST_P(Api, AGradientTooLargeToSquareIsSkippedWithoutClipping) {
  for (const DType dtype : {bfloat16, float32}) {
    const Param a = param("a", dtype, {1, 1}, {1, 1e19});
    Optimizer optimizer = build({a});
    EXPECT_FALSE(step(optimizer).skipped);
    const Values before = snapshot(optimizer);
    EXPECT_TRUE(std::isfinite(norm_of(before, 1)));
    a.gradient.upload({1, -2e19});
    EXPECT_EQ(faults_of(step(optimizer)), "a:0,0,1;");
    EXPECT_TRUE(same(snapshot(optimizer), before));
  }
}

TEST_P(Api, AFloat64GradientPastFloat32IsSkippedEvenWithClipping) {
  const Param a = param("a", float64, {1, 1}, {1, 1e200});
  Optimizer optimizer = build({a}, {}, {.max_grad_norm = 1});
  EXPECT_EQ(faults_of(step(optimizer)), "a:0,0,1;");
  EXPECT_EQ(a.weight.download(), (Values{1, 1}));
}

TEST_P(Api, AFloat16WeightSaturatesWhileItsMasterGrowsOn) {
  const Param a = param("a", float16, {65504, -65504}, {-1, 1});
  Optimizer optimizer = build({a}, {.lr = 1000, .weight_decay = 0}, {.loss_scale = 1.0});
  for (int t = 0; t < 3; ++t) step(optimizer);
  EXPECT_EQ(a.weight.download(), (Values{65504, -65504}));
  EXPECT_TRUE(near(read(optimizer.master(0)), {68504, -68504}, 0, 3 * 0x1P-24));
}

TEST_P(Api, ASkippedStepLeavesNoTraceButInTheReport) {
  const Param a = param("a", bfloat16, {1}, {1}), b = param("b", bfloat16, {1}, {1});
  Optimizer interrupted = build({a}), steady = build({b});
  for (const double gradient : {kNan, 1.0, kInf, 1.0}) {
    a.gradient.fill(gradient);
    EXPECT_EQ(step(interrupted).skipped, gradient != 1);
    if (gradient == 1) step(steady);
  }
  EXPECT_EQ(interrupted.report()->step, 4);
  EXPECT_EQ(faults_of(*interrupted.report()), "");
  EXPECT_EQ(updates(interrupted, 0), 2);
  EXPECT_TRUE(same(snapshot(interrupted), snapshot(steady)));
}

TEST_P(Api, EndlessNansEndInAnErrorThatNamesTheTensor) {
  for (const DType dtype : kHalfTypes) {
    const Param good = param("good", dtype, {1}, {0}), bad = param("bad", dtype, {1}, {kNan});
    Optimizer optimizer = build({good, bad});
    const Ending ending = run_to_error(optimizer, 200);
    // float16 first halves its scale from 2^16 down to 1.
    EXPECT_EQ(ending.step, (dtype == float16 ? 16 : 0) + 100 + GetParam().lag);
    EXPECT_TRUE(contains(ending.message, {"'bad'", "1 NaN", "100 steps"}));
    EXPECT_FALSE(contains(ending.message, {"good"}));
    EXPECT_EQ(good.weight.download(), Values{1});
  }
}

TEST_P(Api, OnlySkipsInARowCountTowardsTheLimit) {
  const Param a = param("a", bfloat16, {1}, {1});
  Optimizer optimizer = build({a}, {}, {.max_skipped_steps = 3});
  for (const double gradient : {kNan, kNan, 1.0, kNan, kNan, 1.0}) {
    a.gradient.fill(gradient);
    ASSERT_EQ(run_to_error(optimizer, 1).step, 0);
  }
  a.gradient.fill(kNan);
  EXPECT_EQ(run_to_error(optimizer, 10).step, 3 + GetParam().lag);
}

TEST_P(Api, WithNoLimitSkipsGoOnAndTheScaleStaysPositive) {
  const Param a = param("a", float16, {1}, {kNan});
  Optimizer optimizer = build({a}, {}, {.max_skipped_steps = std::nullopt});
  EXPECT_EQ(run_to_error(optimizer, 300).step, 0);
  EXPECT_EQ(optimizer.loss_scale(), 0x1P-126);
}

TEST_P(Api, APolicyThatRaisesAtItsFloorEndsTheRunThere) {
  const Param a = param("a", float16, {1}, {kInf});
  const auto scale = std::make_shared<DynamicLossScale>(
      LossScaleSettings{.policy = ScalePolicy::deepspeed, .init_scale = 4});
  Optimizer optimizer = build({a}, {}, {.loss_scale = scale});
  // One overflow is forgiven, two cut the scale to 1, and the fourth finds it there.
  EXPECT_EQ(run_to_error(optimizer, 10).step, 4 + GetParam().lag);
}

TEST_P(Api, SkipsAndScaleChangesAreLoggedAndCleanStepsAreNot) {
  std::vector<std::string> lines;
  const auto log = [&lines](LogLevel level, const std::string& line) {
    lines.push_back((level == LogLevel::info ? "info: " : "warning: ") + line);
  };
  const Param a = param("a", float16, {1}, {1});
  const auto scale = std::make_shared<DynamicLossScale>(LossScaleSettings{.init_scale = 2});
  Optimizer optimizer = build({a}, {}, {.loss_scale = scale, .log = log});
  for (const double gradient : joined({1, kInf, kNan}, Values(GetParam().lag, 1))) {
    a.gradient.fill(gradient);
    ASSERT_EQ(run_to_error(optimizer, 1).step, 0);
  }
  ASSERT_EQ(lines.size(), 4U);
  EXPECT_TRUE(contains(lines[0], {"info: Step 2 skipped", "'a' (1 inf)"}));
  EXPECT_TRUE(contains(lines[1], {"info: Step 2", "from 2 to 1"}));
  EXPECT_TRUE(contains(lines[2], {"warning: Step 3 skipped", "'a' (1 NaN)"}));
  EXPECT_TRUE(contains(lines[3], {"info: Step 3", "from 1 to 0.5"}));
}

}  // namespace
}  // namespace halfstep::test
