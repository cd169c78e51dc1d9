// A whole run: its loss scale, saving and resuming, and memory.
#include "support/allocations.h"
#include "support/target.h"

namespace halfstep::test {
namespace {

using enum DType;

std::shared_ptr<DynamicLossScale> dynamic(const LossScaleSettings& settings) {
  return std::make_shared<DynamicLossScale>(settings);
}

TEST_P(Api, AStepOnWhichTheScaleGrowsUnscalesByTheOldOne) {
  const Param a = param("a", float16, {1, 1}, {0, 0});
  const auto scale = dynamic({.init_scale = 8, .growth_interval = 1});
  Optimizer optimizer = build({a}, {.beta1 = 0}, {.loss_scale = scale});
  EXPECT_FALSE(optimizer.report().has_value());
  for (const double expected : {8, 16, 32}) {
    a.gradient.upload(scaled({3, 4}, optimizer.begin_backward()));
    const Report report = step(optimizer);
    EXPECT_EQ((Values{report.grad_norm, report.loss_scale, report.next_loss_scale, scale->scale()}),
              (Values{5, expected, 2 * expected, 2 * expected}));
    EXPECT_EQ(read(optimizer.state(0)->moments[0]), (Values{3, 4}));
  }
}

TEST_P(Api, GradientsThatMissedTheLossScaleAreRefused) {
  for (const LossScale& scale : {LossScale{}, LossScale{128.0}}) {
    const Param a = param("a", float16, {1}, {1});
    Optimizer optimizer = build({a}, {}, {.loss_scale = scale});
    for (int t = 1; t <= 2; ++t) {
      const Values before = snapshot(optimizer);
      EXPECT_TRUE(contains(error_from<StepError>([&] { optimizer.step(); }), {"begin_backward"}));
      EXPECT_TRUE(same(snapshot(optimizer), before));
      EXPECT_EQ(step(optimizer).step, t);
    }
  }
}

TEST_P(Api, AnOverrideWaitsForTheStepAndPinsTheScaleUntilLifted) {
  const Param a = param("a", float16, {1}, {8});
  Optimizer optimizer = build({a}, {}, {.loss_scale = dynamic({.init_scale = 8})});
  EXPECT_EQ(optimizer.begin_backward(), 8);
  optimizer.override_loss_scale(2);
  EXPECT_EQ(step(optimizer).grad_norm, 1);
  EXPECT_EQ(step(optimizer).grad_norm, 4);
  a.gradient.fill(kInf);
  EXPECT_EQ(step(optimizer).next_loss_scale, 2);
  optimizer.override_loss_scale(std::nullopt);
  EXPECT_EQ(optimizer.loss_scale(), 8);
}

TEST_P(Api, TheOptimizerFollowsAScaleLoadedIntoItsDynamicLossScale) {
  const Param a = param("a", float16, {1}, {1});
  const auto scale = dynamic({});
  Optimizer optimizer = build({a}, {}, {.loss_scale = scale});
  step(optimizer);
  scale->load(DynamicLossScale({.init_scale = 4, .growth_interval = 1}));
  const Report report = step(optimizer);
  EXPECT_EQ((Values{report.loss_scale, report.next_loss_scale}), (Values{4, 8}));
}

TEST_P(Api, ARunResumedAtAnyStepContinuesBitForBit) {
  constexpr int kSteps = 10;
  const auto make_params = [] {
    std::vector<Param> params;
    params.reserve(kFloatingTypes.size());
    for (const DType dtype : kFloatingTypes) {
      params.push_back(param("", dtype, Random(1).uniform(37), Values(37)));
    }
    return params;
  };
  const auto train = [](Optimizer& optimizer, const std::vector<Param>& params, int first,
                        int end) {
    Values seen;
    for (int t = first; t < end; ++t) {
      for (const Param& p : params) p.gradient.upload(Random(t).uniform(37, 16));
      if (t == 1 || t == 3) params[0].gradient.fill(kInf);
      const Report report = step(optimizer);
      seen = joined(seen, {static_cast<double>(report.step), report.next_loss_scale});
    }
    return joined(seen, snapshot(optimizer));
  };
  const auto copy = [](const Tensor& from, const Tensor& to) {
    Buffer(GetParam(), to).upload(read(from));
  };

  for (const int saved_at : {0, 2, 5}) {
    const auto params = make_params(), loaded = make_params();
    const auto scale =
        dynamic({.policy = ScalePolicy::megatron, .init_scale = 16, .growth_interval = 3});
    Optimizer original = build({params.begin(), params.end()}, {}, {.loss_scale = scale});
    Optimizer resumed = build({loaded.begin(), loaded.end()});
    train(original, params, 0, saved_at);

    resumed.set_run_state(original.run_state());
    for (std::size_t i = 0; i < params.size(); ++i) {
      loaded[i].weight.upload(params[i].weight.download());
      const ParameterState* from = original.state(i);
      if (from == nullptr) continue;
      resumed.make_state({&i, 1});
      const ParameterState& to = *resumed.state(i);
      copy(from->step, to.step);
      copy(from->moments[0], to.moments[0]);
      copy(from->moments[1], to.moments[1]);
      if (from->master) copy(*from->master, *to.master);
    }
    EXPECT_TRUE(
        same(train(resumed, loaded, saved_at, kSteps), train(original, params, saved_at, kSteps)))
        << saved_at;
  }
}

TEST_P(Api, TheRunStateCarriesTheSkipCountAndTheOverride) {
  const Param a = param("a", float16, {1}, {kNan});
  Optimizer original = build({a}), resumed = build({a});
  original.override_loss_scale(32);
  step(original);
  step(original);
  resumed.set_run_state(original.run_state());
  EXPECT_EQ(step(resumed).loss_scale, 32);
  EXPECT_EQ(resumed.run_state().hopeless_skips, 3);
}

TEST_P(Api, StateOutlivesItsOptimizer) {
  const Param a = param("a", bfloat16, {1}, {2});
  Tensor moment;
  {
    Optimizer first = build({a}, {.beta1 = 0.5});
    step(first);
    Optimizer second = std::move(first);
    step(second);
    moment = second.state(0)->moments[0];
  }
  EXPECT_EQ(read(moment), Values{1.5});
}

TEST_P(Api, MemoryIsCountedInBytesPerElement) {
  using Counts = std::vector<std::size_t>;
  const std::vector<std::pair<DType, Counts>> cases{{bfloat16, {200, 200, 200, 800}},
                                                    {float16, {200, 200, 400, 800}},
                                                    {float32, {400, 400, 0, 800}},
                                                    {float64, {800, 800, 0, 1600}}};
  for (const auto& [dtype, expected] : cases) {
    const Param a = param("a", dtype, Values(100), Values(100));
    Optimizer optimizer = build({a});
    EXPECT_EQ(optimizer.memory().moments, 0U);
    step(optimizer);
    const MemoryUse use = optimizer.memory();
    EXPECT_EQ((Counts{use.weights, use.gradients, use.masters, use.moments}), expected);
  }
}

TEST_P(Api, ASteadyStepAllocatesNothingThatGrowsWithTheModel) {
  const auto bytes_per_step = [](std::size_t tensors, std::int64_t rows) {
    std::vector<Param> params;
    params.reserve(tensors);
    for (std::size_t i = 0; i < tensors; ++i) {
      const Buffer gradient(GetParam(), bfloat16, {rows, 64});
      params.push_back({"", Buffer(GetParam(), bfloat16, {rows, 64}),
                        i % 2 == 0 ? gradient : gradient.strided({rows, 64}, {1, rows})});
    }
    const std::size_t at_start = bytes_allocated();
    Optimizer optimizer = build({params.begin(), params.end()}, {}, {.max_grad_norm = 1});
    for (int t = 0; t <= GetParam().lag; ++t) optimizer.step({.threads = 2});
    const std::size_t before = bytes_allocated();
    EXPECT_GT(before, at_start) << "Allocations are not being counted.";
    for (std::size_t i = 0; i < tensors; ++i) optimizer.set_gradient(i, params[i].gradient.view());
    optimizer.step({.threads = 2});
    return bytes_allocated() - before;
  };
  const std::size_t small = bytes_per_step(2, 256);
  EXPECT_LE(bytes_per_step(2, 4096), small);
  EXPECT_LE(bytes_per_step(300, 2), small);
}

}  // namespace
}  // namespace halfstep::test
