// The EMA, the whole masters, and the schedule-free rule's counters.
#include "support/target.h"

namespace halfstep::test {
namespace {

using enum DType;

TEST_P(Api, TheAverageFollowsTheMastersAlsoWithoutAGradientAndNotInASkippedStep) {
  Random random(5);
  Options usual;
  if (GetParam().tweak) GetParam().tweak(usual);
  for (const char* rule : {"adamw", usual.offload ? "lion" : "external"}) {
    std::vector<Param> params;
    params.reserve(kFloatingTypes.size());
    for (const DType dtype : kFloatingTypes)
      params.push_back(param("", dtype, random.uniform(301), random.uniform(301)));
    Optimizer optimizer = build({params.begin(), params.end()}, {.lr = 0.1},
                                {.rule = rule, .loss_scale = 1.0, .ema = Ema{0.75}});
    std::vector<Values> exact;
    exact.reserve(params.size());
    for (const Param& p : params) exact.push_back(p.weight.download());
    for (int t = 0; t < 4; ++t) {
      if (t == 2) optimizer.clear_gradient(1);
      const bool skips = step(optimizer, {.overflowed = t == 1}).skipped;
      descend(GetParam(), optimizer);
      optimizer.finish_step();
      EXPECT_EQ(read(optimizer.ema_rate_on_device())[0], skips ? 0 : 0.25);
      for (std::size_t i = 0; i < params.size() && !skips; ++i) {
        const Values master = read(optimizer.master(i));
        for (std::size_t k = 0; k < master.size(); ++k)
          exact[i][k] += (master[k] - exact[i][k]) / 4;
      }
    }
    EXPECT_EQ(optimizer.run_state().ema_steps, 3);
    for (std::size_t i = 0; i < params.size(); ++i)
      EXPECT_TRUE(near(read(optimizer.average(i).value()), exact[i], 3e-7)) << rule << i;
  }
}

TEST_P(Api, MastersThatAreSetComeBackWhole) {
  const Param p = param("w", bfloat16, {1, 2, 3}, {0, 0, 0});
  Optimizer optimizer = build({p});
  std::array given{0.1F, -1e-20F, 3.0000002F};
  const std::vector<WholeTensor> tensors{{"w", {{given.data(), float32, {3}}, nullptr}}};
  EXPECT_EQ(set_masters({.optimizer = &optimizer}, tensors), "");
  const auto found = gather_masters({.optimizer = &optimizer});
  ASSERT_EQ(found.size(), 1);
  EXPECT_TRUE(same(read(found[0].tensor), {given.begin(), given.end()}));
  EXPECT_NE(
      error_from<ArgumentError>([&] { set_masters({.optimizer = &optimizer}, {}); }).find("'w'"),
      std::string::npos);
}

TEST_P(Api, AScheduleFreeStepThatIsTakenMovesItsCountersOn) {
  const Param p = param("w", float32, {1}, {2});
  Optimizer optimizer = build({p}, {.lr = 0.5, .weight_decay = 0}, {.rule = "schedule_free"});
  for (const bool overflowed : {false, true, false}) step(optimizer, {.overflowed = overflowed});
  // z goes from 1 to 0.5 and 0, and x is the mean of the last two.
  EXPECT_TRUE(near(read(optimizer.master(0)), {0.9 * 0.25}, 1e-6));
  const auto& named = optimizer.hyperparameters(0).named;
  EXPECT_EQ(std::ranges::count(named, NamedSetting{"k", 2}), 1);
}

}  // namespace
}  // namespace halfstep::test
