// The parts of a step that the caller may take over: the update, and the loss scale.
#include <algorithm>

#include "support/target.h"

namespace halfstep::test {
namespace {

using enum DType;

/// Offload is refused, so that target runs as the plain GPU.
Optimizer external(const Target& target, std::vector<Group> groups, Options options = {}) {
  const ForcedIsa forced(target.isa);
  options.rule = "external";
  return Optimizer(std::move(groups), std::move(options));
}

TEST_P(Api, AFusedGroupAndAnExternalOneShareOneClip) {
  const Param fused = param("fused", float32, {1}, {3});
  const Param own = param("own", bfloat16, {1}, {4});
  Optimizer optimizer = external(
      GetParam(),
      {{.hyperparameters = {.lr = 0.5, .weight_decay = 0}, .parameters = {fused}, .rule = "sgd"},
       {.parameters = {own}}},
      {.max_grad_norm = 2.5});
  EXPECT_EQ(step(optimizer).grad_norm, 5);
  ASSERT_EQ(optimizer.pending(), std::vector<std::size_t>{1});
  descend(GetParam(), optimizer, 0.25);
  optimizer.finish_step();
  EXPECT_TRUE(near(fused.weight.download(), {0.25}, 1e-6));
  EXPECT_TRUE(near(read(optimizer.master(1)), {0.5}, 1e-6));
}

TEST_P(Api, AnExternalRuleGetsClippedGradientsAndItsMastersBecomeTheWeights) {
  constexpr std::int64_t kCount = 70;
  Random random(2);
  std::vector<Group> groups(2);
  std::vector<Param> params;
  std::vector<Values> start;
  Values all[2];
  for (const DType gradient : kFloatingTypes) {
    for (const DType weight : kFloatingTypes) {
      const std::size_t group = params.size() / 8;
      const Buffer room(GetParam(), weight, {2 * kCount});
      const Param& p = params.emplace_back(
          Param{"", room.strided({kCount}, {gradient == float32 ? 2 : 1}),
                buffer(gradient, random.uniform(kCount, group == 0 ? 8 : 0.125))});
      p.weight.upload(random.uniform(kCount));
      start.push_back(p.weight.download());
      all[group] = joined(all[group], p.gradient.download());
      groups[group].parameters.push_back(p);
    }
  }
  const Buffer idle = buffer(bfloat16, {1});
  groups[1].parameters.push_back({"idle", idle.view()});
  Optimizer optimizer =
      external(GetParam(), groups, {.max_grad_norm = 1, .clip_per_group = true, .loss_scale = 4.0});

  step(optimizer);
  ASSERT_EQ(optimizer.pending().size(), params.size());
  descend(GetParam(), optimizer, 0.5);
  EXPECT_TRUE(same(params[1].weight.download(), start[1]));
  std::vector<Values> handed_over;
  for (const std::size_t i : optimizer.pending())
    handed_over.push_back(read(optimizer.state(i)->gradient.value()));
  optimizer.finish_step();
  EXPECT_TRUE(optimizer.pending().empty());
  EXPECT_FALSE(optimizer.state(0)->gradient);
  for (std::size_t i = 0; i < params.size(); ++i) {
    SCOPED_TRACE(i);
    const DType dtype = params[i].weight.view().dtype;
    const double slack = dtype == float64 ? 1e-14 : 2e-7;
    const double clip = std::min(1.0, 1 / (norm_of(all[i / 8], 2) / 4 + 1e-6));
    const Values gradient = scaled(params[i].gradient.download(), clip / 4);
    EXPECT_TRUE(near(handed_over[i], gradient, 0, slack));
    for (std::size_t e = 0; e < gradient.size(); ++e) start[i][e] -= 0.5 * gradient[e];
    const Values master = read(optimizer.master(i));
    EXPECT_TRUE(near(master, start[i], slack));
    EXPECT_TRUE(same(params[i].weight.download(), rounded(dtype, master)));
  }
}

TEST_P(Api, AnExternalRuleKeepsEditsAndWhatTheWeightsLack) {
  for (const DType dtype : kHalfTypes) {
    Values weights(67, 1), gradients(67, 1);
    weights[65] = gradients[65] = 0;
    const Param p = param("p", dtype, weights, gradients);
    Optimizer optimizer = external(GetParam(), {{.parameters = {p}}}, {.loss_scale = 1.0});
    Values masters = weights;
    for (int t = 0; t < 2; ++t) {
      step(optimizer);
      descend(GetParam(), optimizer, 0x1P-16);
      optimizer.finish_step();
      for (std::size_t e = 0; e < masters.size(); ++e) masters[e] -= 0x1P-16 * gradients[e];
      EXPECT_TRUE(same(read(optimizer.state(0)->master.value()), masters));
      EXPECT_TRUE(same(p.weight.download(), rounded(dtype, masters)));
      weights = p.weight.download();
      weights[3] = masters[3] = 3;
      weights[65] = masters[65] = -0.0;  // As pruning by a mask leaves it.
      p.weight.upload(weights);
    }
    optimizer.refresh_masters();
    EXPECT_TRUE(same(read(optimizer.master(0)), weights));
  }
}

TEST_P(Api, AnExternalRuleIsGivenNothingAfterASkipAndMustFinishEachStep) {
  const Param p = param("p", bfloat16, {1, 2}, {1, kInf});
  Optimizer optimizer = external(GetParam(), {{.parameters = {p}}}, {.max_skipped_steps = 2});
  EXPECT_EQ(step(optimizer).non_finite.at(0).infs, 1);
  EXPECT_TRUE(optimizer.pending().empty());
  optimizer.finish_step();
  EXPECT_THROW(optimizer.step(), NonFiniteError);  // With no lag, also on a GPU.
  EXPECT_TRUE(same(read(optimizer.master(0)), {1, 2}));

  p.gradient.fill(1);
  step(optimizer);
  for (const auto& call : std::vector<std::function<void()>>{
           [&] { optimizer.step(); }, [&] { optimizer.regroup({{.parameters = {p}}}, {}); },
           [&] { optimizer.make_state(optimizer.pending()); }}) {
    EXPECT_TRUE(contains(error_from<StepError>(call), {"finish_step"}));
  }
  descend(GetParam(), optimizer, 0.5);
  optimizer.finish_step();
  EXPECT_TRUE(same(p.weight.download(), {0.5, 1.5}));
  EXPECT_THROW(external(GetParam(), {{.parameters = {p}}}, {.offload = Offload{}}), ArgumentError);
}

TEST_P(Api, AnOuterScaleUnscalesWhileTheOptimizersOwnRests) {
  const Param p = param("p", float16, {1, 1}, {24, 32});
  Optimizer optimizer = build({p}, {.lr = 0.125, .weight_decay = 0}, {.rule = "sgd"});
  const double own = optimizer.loss_scale();
  optimizer.step({.grad_multiplier = 0.5, .outer_scale = 4});
  Report report = optimizer.report().value();
  EXPECT_TRUE(same({report.grad_norm, report.loss_scale, report.next_loss_scale}, {5, 4, 4}));
  EXPECT_TRUE(same(p.weight.download(), {0.625, 0.5}));

  const Values before = snapshot(optimizer);
  optimizer.step({.outer_scale = 4, .overflowed = true});
  report = optimizer.report().value();
  EXPECT_TRUE(report.skipped && report.non_finite.empty());
  EXPECT_EQ(optimizer.loss_scale(), own);
  EXPECT_THROW(optimizer.step({.outer_scale = 0}), ArgumentError);
  EXPECT_TRUE(
      contains(error_from<StepError>([&] { step(optimizer, {.outer_scale = 4}); }), {"one of"}));
  EXPECT_TRUE(same(snapshot(optimizer), before));
}

TEST_P(Api, SkipsAreHopelessOnlyOnceAnOuterScaleIsDownToOne) {
  const Param p = param("p", float32, {1}, {kNan});
  Optimizer optimizer = build({p}, {}, {.max_skipped_steps = 1});
  const auto steps = [&](double scale) {
    for (int t = 0; t <= GetParam().lag; ++t) optimizer.step({.outer_scale = scale});
  };
  steps(2);
  EXPECT_THROW(steps(1), NonFiniteError);
}

}  // namespace
}  // namespace halfstep::test
