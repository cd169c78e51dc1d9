// The low-precision formats, beside the exact one.
#include "support/target.h"

namespace halfstep::test {
namespace {

TEST_P(Api, ALeanStepIsTheExactOneRoundedToANeighbour) {
  constexpr std::int64_t kCount = 1003;
  const auto step_in = [&](const Param& p, const Format& format) {
    Optimizer optimizer = build_groups({{"", {.lr = 0.01}, {p}, format}});
    step(optimizer);
    return optimizer;
  };
  const auto fresh = [] {
    return param("p", DType::bfloat16, Random(1).uniform(kCount), Random(2).spread(kCount, -6, 0));
  };
  const Param original = fresh();
  Optimizer exact = step_in(original, {});
  for (const Format& format : kLowPrecisionFormats) {
    const Param p = fresh();
    Optimizer low_precision = step_in(p, format);
    const ParameterState& state = *low_precision.state(0);
    EXPECT_EQ(state.master.has_value(), format.master_weights);
    EXPECT_TRUE(near(read(low_precision.master(0)), read(exact.master(0)), 0,
                     format.master_weights ? 0 : 0x1P-7));
    for (std::size_t k = 0; k < 2; ++k) {
      const Values expected = read(exact.state(0)->moments[k]);
      if (format.moments != Moments::eight_bit) {
        EXPECT_TRUE(near(read(state.moments[k]), expected, 0,
                         format.moments == Moments::bf16 ? 0x1P-7 : 0));
        continue;
      }
      const Buffer codes(cpu_target(), DType::uint8, {kCount});
      const Buffer scales(cpu_target(), DType::bfloat16, {(kCount + 31) / 32});
      const Buffer values(cpu_target(), DType::float32, {kCount});
      codes.upload(read(state.moments[k]));
      scales.upload(read(state.scales.at(k)));
      decode_moment("adamw", k, codes.view(), scales.view(), values.view());
      EXPECT_TRUE(near(values.download(), expected, k == 0 ? 0x1P-20 : 0, 0.125));
    }
  }
}

TEST_P(Api, TheNoiseFollowsTheSeedAndTheName) {
  const auto weights = [](const char* name, std::uint64_t seed) {
    const Param p = param(name, DType::bfloat16, Values(200, 1), Values(200, 1));
    Optimizer optimizer = build_groups({{"", {}, {p}, {.master_weights = false}}}, {.seed = seed});
    step(optimizer);
    return p.weight.download();
  };
  EXPECT_TRUE(same(weights("a", 0), weights("a", 0)));
  EXPECT_FALSE(same(weights("a", 1), weights("a", 0)));
  EXPECT_FALSE(same(weights("b", 0), weights("a", 0)));
}

TEST_P(Api, ARunStateBringsItsSeedAndOneWithoutLeavesTheOptimizersOwn) {
  const auto weights = [](std::uint64_t given, std::optional<std::uint64_t> saved) {
    const Param p = param("a", DType::bfloat16, Values(200, 1), Values(200, 1));
    Optimizer optimizer = build_groups({{"", {}, {p}, {.master_weights = false}}}, {.seed = given});
    optimizer.set_run_state({.seed = saved});
    EXPECT_EQ(optimizer.run_state().seed, saved.value_or(given));
    step(optimizer);
    return p.weight.download();
  };
  EXPECT_TRUE(same(weights(1, 2), weights(2, std::nullopt)));
  EXPECT_FALSE(same(weights(1, 2), weights(1, std::nullopt)));
}

TEST_P(Api, AStepCountGoesOnPastTheLastThatAFloat32Holds) {
  const Param p = param("a", DType::bfloat16, Values(200, 1), Values(200, 1));
  Optimizer optimizer = build_groups({{"", {}, {p}, {.master_weights = false}}});
  step(optimizer);
  Buffer(GetParam(), optimizer.state(0)->step).fill(0x1P24);
  for (int i = 0; i < 3; ++i) step(optimizer);
  EXPECT_TRUE(same(read(optimizer.state(0)->step), {0x1P24 + 3}));
}

TEST_P(Api, AFormatThatDoesNotSuitIsRefused) {
  const auto error = [](DType dtype, const Format& format, const Hyperparameters& settings = {}) {
    return error_from<ArgumentError>(
        [&] { build_groups({{"", settings, {param("w", dtype, {1}, {1})}, format}}); });
  };
  EXPECT_TRUE(contains(error(DType::float16, {.master_weights = false}), {"'w'", "float16"}));
  EXPECT_TRUE(contains(error(DType::float64, {Moments::bf16}), {"'w'", "float64"}));
  EXPECT_TRUE(contains(error(DType::float32, {Moments::bf16}, {.amsgrad = true}), {"amsgrad"}));

  const Param p = param("w", DType::float32, {1}, {1});
  Optimizer optimizer = build_groups({{"", {}, {p}, {Moments::eight_bit}}});
  EXPECT_THROW(optimizer.set_hyperparameters(0, {.amsgrad = true}), ArgumentError);
  step(optimizer);
  EXPECT_EQ(optimizer.state(0)->moments.size(), 2U);
}

}  // namespace
}  // namespace halfstep::test
