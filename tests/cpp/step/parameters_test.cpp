// Parameters that are odd, strided, edited, moved or regrouped.
#include "support/target.h"

namespace halfstep::test {
namespace {

using enum DType;
using Positions = std::vector<std::optional<std::size_t>>;

TEST_P(Api, AParameterIsLeftAloneOnStepsWithoutItsGradient) {
  const Param busy = param("busy", bfloat16, {1}, {3});
  const Param rare = param("rare", bfloat16, {2}, {4}), twin = param("twin", bfloat16, {2}, {4});
  Optimizer optimizer = build({busy, rare}), alone = build({twin});
  for (const bool present : {false, true, false, false, true, false}) {
    optimizer.clear_gradient(1);
    if (present) {
      optimizer.set_gradient(1, rare.gradient.view());
      step(alone);
    }
    EXPECT_EQ(step(optimizer).grad_norm, present ? 5 : 3);
    EXPECT_TRUE(same(snapshot(optimizer, 1), snapshot(alone)));
  }
  EXPECT_EQ((Values{updates(optimizer, 0), updates(optimizer, 1)}), (Values{6, 2}));
}

TEST_P(Api, AStepWithNoGradientsChangesNeitherWeightsNorScale) {
  const Buffer weight = buffer(float16, {1});
  const auto scale = std::make_shared<DynamicLossScale>(LossScaleSettings{.growth_interval = 1});
  Optimizer optimizer = build({{.weight = weight.view()}}, {.lr = 1}, {.loss_scale = scale});
  optimizer.step();
  EXPECT_FALSE(optimizer.report()->skipped);
  EXPECT_EQ(optimizer.report()->grad_norm, 0);
  EXPECT_EQ(optimizer.loss_scale(), 0x1P16);
  EXPECT_EQ(optimizer.state(0), nullptr);
  EXPECT_EQ(read(optimizer.master(0)), Values{1});
}

TEST_P(Api, ScalarsEmptyTensorsAndEmptyGroupsAllStep) {
  const Param scalar{"scalar", buffer(bfloat16, {1}).strided({}, {}),
                     buffer(bfloat16, {2}).strided({}, {})};
  const TensorView nothing{nullptr, bfloat16, {3, 0}, {}, GetParam().device};
  Optimizer optimizer = build_groups(
      {{}, {"", {.lr = 0.25, .weight_decay = 0}, {{"empty", nothing, nothing}, scalar}}});
  const Report report = step(optimizer);
  EXPECT_EQ((Values{report.groups.at(0).grad_norm, report.grad_norm}), (Values{0, 2}));
  EXPECT_EQ(scalar.weight.download(), Values{0.75});
  EXPECT_EQ(updates(optimizer, 0), 1);
  EXPECT_EQ(optimizer.master(0).shape, nothing.shape);
}

struct Layout {
  Sizes strides;
  std::int64_t offset = 0;
};

TEST_P(Api, AnyStridesGiveTheResultOfContiguousTensors) {
  const Sizes shape{5, 29, 31};  // Rows straddle a block's border.
  constexpr std::int64_t kCount = 5 * 29 * 31, kRoom = 2 * kCount + 8;
  const Layout row_major{{899, 31, 1}}, channels_last{{899, 1, 29}}, transposed{{1, 5, 145}};
  const Layout odd_offset{{899, 31, 1}, 3}, gaps{{1798, 62, 2}, 1};
  const Layout reversed{{-899, -31, -1}, kCount - 1};
  const std::vector<std::pair<Layout, Layout>> cases{
      {channels_last, channels_last}, {transposed, row_major}, {row_major, transposed},
      {odd_offset, odd_offset},       {gaps, reversed},        {reversed, gaps}};
  Random random(1);
  const Values weights = random.uniform(kCount), gradients = random.uniform(kCount);
  for (const DType dtype : kFloatingTypes) {
    const Param plain = param("plain", dtype, weights, gradients);
    Optimizer expected = build({plain}, {.lr = 0.1}, {.loss_scale = 1.0});
    step(expected);
    const double norm = step(expected).grad_norm;
    for (const auto& [w, g] : cases) {
      SCOPED_TRACE(to_string(dtype) + testing::PrintToString(std::pair(w.strides, g.strides)));
      const Buffer storage(GetParam(), dtype, {kRoom});
      const Param p{"p", storage.strided(shape, w.strides, w.offset),
                    Buffer(GetParam(), dtype, {kRoom}).strided(shape, g.strides, g.offset)};
      p.weight.upload(weights);
      p.gradient.upload(gradients);
      Optimizer optimizer = build({p}, {.lr = 0.1}, {.loss_scale = 1.0});
      step(optimizer);
      EXPECT_TRUE(near({step(optimizer).grad_norm}, {norm}, 0, 1e-14));
      EXPECT_TRUE(same(snapshot(optimizer), snapshot(expected)));
      EXPECT_TRUE(same(read(optimizer.master(0)), read(expected.master(0))));
      EXPECT_TRUE(same(p.gradient.download(), plain.gradient.download()));
      p.weight.fill(0);
      EXPECT_TRUE(same(storage.download(), Values(kRoom))) << "Written outside the view.";
    }
  }
}

TEST_P(Api, AGradientMayChangeItsAddressDtypeAndStridesBetweenSteps) {
  const Values gradient{2, 2, 2};
  const Param a = param("a", bfloat16, {1, 2, 3}, gradient);
  const Param b = param("b", bfloat16, {1, 2, 3}, gradient);
  Optimizer changing = build({a}), steady = build({b});
  Buffer last = a.gradient;
  for (const Buffer& next : {buffer(bfloat16, gradient), buffer(bfloat16, gradient),
                             buffer(float64, gradient), buffer(float16, {2}).strided({3}, {0})}) {
    changing.set_gradient(0, next.view());
    last.fill(kNan);
    last = next;
    step(changing);
    step(steady);
    EXPECT_TRUE(same(snapshot(changing), snapshot(steady)));
  }
}

TEST_P(Api, TheNextStepStartsFromAnEditedWeight) {
  for (const DType dtype : kFloatingTypes) {
    Random random(2);
    const Param a = param("a", dtype, Values(200), random.uniform(200));
    Optimizer optimizer = build({a}, {}, {.loss_scale = 1.0});
    for (const Values& edit : {random.uniform(200), random.uniform(200), Values(200)}) {
      a.weight.upload(edit);
      optimizer.set_lr(0);
      step(optimizer);
      // A stale remainder is worth at most half a unit.
      EXPECT_TRUE(
          near(read(optimizer.master(0)), rounded(dtype, edit), 0, dtype == bfloat16 ? 0x1P-8 : 0));
      EXPECT_TRUE(near(a.weight.download(), rounded(dtype, edit), 0));
      optimizer.set_lr(0.01);
      step(optimizer);
    }
  }
}

TEST_P(Api, RefreshingMakesEveryMasterItsWeight) {
  for (const DType dtype : kHalfTypes) {
    const Param a = param("a", dtype, Random(3).uniform(99), Values(99, 1));
    Optimizer optimizer = build({a}, {}, {.loss_scale = 1.0});
    step(optimizer);
    const Values weights = a.weight.download();
    EXPECT_NE(read(optimizer.master(0)), weights);
    optimizer.refresh_masters();
    EXPECT_TRUE(same(read(optimizer.master(0)), weights));
  }
}

TEST_P(Api, AMovedWeightKeepsItsStateAndItsOldMemoryIsLeftAlone) {
  const Values weights{1, 2, 3, 4, 5, 6}, gradients{1, -1, 1, 1, -2, 0};
  const auto matrix = [](const Values& v) { return buffer(bfloat16, v).strided({2, 3}, {}); };
  const Param a{"a", matrix(weights), matrix(gradients)};
  const Param b{"b", matrix(weights), matrix(gradients)};
  Optimizer moving = build({a}, {.lr = 0.3}), steady = build({b}, {.lr = 0.3});
  step(moving);
  step(steady);
  const Values left = a.weight.download();
  const Buffer moved = buffer(bfloat16, Values(6)).strided({2, 3}, {1, 2});
  moved.upload(left);
  moving.set_weight(0, moved.view());
  step(moving);
  step(steady);
  EXPECT_TRUE(same(snapshot(moving), snapshot(steady)));
  EXPECT_EQ(a.weight.download(), left);
}

TEST_P(Api, RegroupingKeepsTheStateOfOldParametersAndStartsNewOnes) {
  const Param kept = param("kept", bfloat16, {1}, {1}), twin = param("twin", bfloat16, {1}, {1});
  const Param dropped = param("dropped", float32, {1, 2}, {1, 1});
  const Param added = param("added", float32, {1}, {1});
  Optimizer optimizer = build({dropped, kept}), steady = build({twin});
  step(optimizer);
  step(steady);
  const Values left = dropped.weight.download();
  optimizer.regroup({{"old", {}, {kept}}, {"new", {.lr = 0.5, .weight_decay = 0}, {added}}},
                    Positions{1});
  const Report report = step(optimizer);
  step(steady);
  EXPECT_EQ(report.step, 2);
  EXPECT_EQ(report.groups.at(1).name, "new");
  EXPECT_TRUE(same(snapshot(optimizer, 0), snapshot(steady)));
  EXPECT_EQ(updates(optimizer, 1), 1);
  EXPECT_TRUE(near(added.weight.download(), {0.5}, 0x1P-22));
  EXPECT_EQ(dropped.weight.download(), left);
}

TEST_P(Api, TheFirstFloat16ParameterTurnsTheAutomaticScaleOn) {
  const Param a = param("a", bfloat16, {1}, {1}), b = param("b", float16, {1}, {1});
  Optimizer optimizer = build({a});
  EXPECT_EQ(optimizer.loss_scale(), 1);
  optimizer.regroup({{.parameters = {a, b}}}, Positions{0});
  EXPECT_EQ(optimizer.loss_scale(), 0x1P16);
}

}  // namespace
}  // namespace halfstep::test
