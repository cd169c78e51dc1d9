// What the ranks decide together, and what that costs.
#include <array>
#include <barrier>
#include <utility>

#include "support/sites.h"

#ifdef HALFSTEP_TESTS_EMULATE_CUDA
#include <emulator/control.h>
#endif

namespace halfstep::test {
namespace {

TEST_P(Threads, AnEmbeddingTiedAcrossStagesCountsOnce) {
  for (const bool one_name : {true, false}) {
    run(2, [one_name](const Rank& rank) {
      const bool last = rank->rank() == 1;
      const Param tied = param(last && !one_name ? "head" : "embedding", {12});
      const Param layer = last ? param("layers.1", {4}) : param("layers.0", {3});
      Optimizer optimizer = build({{.parameters = {tied, layer}}});
      optimizer.distribute({.group = rank}, {{.duplicate = last && !one_name}, {}});
      EXPECT_EQ(step(optimizer).grad_norm, 13);
      EXPECT_LT(tied.weight.download()[0], 1);
    });
  }
}

TEST_P(Threads, AStageWithNoGradientsOrNoParametersReportsTheSameNorm) {
  run(3, [](const Rank& rank) {
    const Param p = param("layers." + std::to_string(rank->rank()), {3, 4});
    std::vector<Parameter> parameters;
    if (rank->rank() != 0) parameters.push_back(p);
    Optimizer optimizer = build({{.parameters = parameters}}, {.max_grad_norm = 1});
    if (rank->rank() == 1) optimizer.clear_gradient(0);
    optimizer.distribute({.group = rank});
    for (int t = 0; t < 4; ++t) EXPECT_EQ(step(optimizer).grad_norm, 5);
    EXPECT_EQ(p.weight.download()[0] < 1, rank->rank() == 2);
  });
}

TEST_P(Threads, ANanInAnyOneReplicaMakesEveryRankSkipAndNameIt) {
  run(3, [](const Rank& rank) {
    const Param p = param("p", {1, 1}, DType::float16);
    const auto scale = std::make_shared<DynamicLossScale>(LossScaleSettings{.init_scale = 64});
    std::string log;
    const auto keep = [&log](LogLevel, const std::string& line) { log += line; };
    Optimizer optimizer = build({{.parameters = {p}}}, {.loss_scale = scale, .log = keep});
    optimizer.distribute({.group = rank});
    for (int culprit = 0; culprit < 3; ++culprit) {
      const Values before = p.weight.download();
      p.gradient.upload({1, rank->rank() == culprit ? kNan : 1});
      const Report report = step(optimizer);
      EXPECT_TRUE(report.skipped);
      EXPECT_EQ(report.next_loss_scale, 32 >> culprit);
      EXPECT_TRUE(same(p.weight.download(), before));
      // Where errors come late, so do the names from other ranks, and only in the log.
      EXPECT_EQ(report.non_finite.size(), target().lag == 0 || rank->rank() == culprit ? 1U : 0U);
      for (const NonFinite& found : report.non_finite) {
        EXPECT_EQ(found.name, "p");
        EXPECT_EQ(found.rank, culprit);
        EXPECT_EQ(found.nans, 1);
      }
      p.gradient.fill(1);
      for (int t = 0; t < target().lag; ++t) EXPECT_FALSE(step(optimizer).skipped);
      EXPECT_TRUE(contains(std::exchange(log, {}), {"rank " + std::to_string(culprit)}));
    }
  });
}

TEST_P(Threads, AStageWithNoParametersSkipsWithTheOthers) {
  run(2, [](const Rank& rank) {
    const Param p = param("p", {3, 4});
    Optimizer optimizer = build({{.parameters = std::vector<Parameter>(rank->rank(), p)}});
    optimizer.distribute({.group = rank});
    for (int t = 0; t < 7; ++t) {
      p.gradient.upload({3, t % 3 == 1 ? kInf : 4});
      EXPECT_EQ(step(optimizer).skipped, t % 3 == 1);
    }
    EXPECT_EQ(optimizer.report()->grad_norm, 5);
  });
}

TEST(Disagreement, OnOptionsShapesOrPlacementsIsRefusedOnEveryRank) {
  struct Side {
    Options options{.max_grad_norm = 1};
    Sizes shape{2, 3};
    std::vector<Placement> placements{};
  };
  const std::vector<Side> odd_ones{{.options = {.max_grad_norm = 2}},
                                   {.options = {}},
                                   {.options = {.max_grad_norm = 1, .norm_type = 1}},
                                   {.options = {.max_grad_norm = 1, .clip_per_group = true}},
                                   {.options = {.max_grad_norm = 1, .loss_scale = 8.0}},
                                   {.options = {.max_grad_norm = 1, .max_skipped_steps = 3}},
                                   {.shape = {3, 2}},
                                   {.placements = {slice(9, 0, 2)}},
                                   {.placements = {slice(6, 3, 9)}},
                                   {.placements = {{}, {}}}};
  for (std::size_t i = 0; i < odd_ones.size(); ++i) {
    std::array<std::string, 3> errors;
    run_ranks(3, [&](const Rank& rank) {
      const Side side = rank->rank() == 1 ? odd_ones[i] : Side{};
      const Buffer weight(cpu_target(), DType::float32, side.shape);
      Optimizer optimizer({{.parameters = {{"p", weight.view()}}}}, side.options);
      errors.at(rank->rank()) =
          error_from<ArgumentError>([&] { optimizer.distribute({rank}, side.placements); });
    });
    for (const std::string& error : errors) EXPECT_NE(error, "") << i;
  }
}

TEST(Disagreement, OnTheParametersToAverageIsRefusedOnEveryRank) {
  run_ranks(3, [](const Rank& rank) {
    const Buffer weight(cpu_target(), DType::float32, {2});
    Optimizer optimizer({{.parameters = {{rank->rank() == 2 ? "other" : "p", weight.view()}}}});
    EXPECT_THROW(optimizer.distribute({.group = rank, .data = rank}), ArgumentError);
  });
}

TEST_P(Threads, StagesThatShareLayerNamesAreRefusedAtTheFirstFiniteStep) {
  run(2, [](const Rank& rank) {
    const Param p = param("layers.0.weight", {kInf, 1});
    Optimizer optimizer = build({{.parameters = {p}}});
    optimizer.distribute({.group = rank});
    EXPECT_TRUE(step(optimizer).skipped);
    p.gradient.fill(1 + rank->rank());
    EXPECT_TRUE(contains(error_of_step<StepError>(optimizer), {"layers.0.weight", "place("}));
    EXPECT_TRUE(same(p.weight.download(), {1, 1}));
  });
}

TEST(Absence, ARankThatNeverArrivesIsAnErrorOnTheOthers) {
  std::vector<Rank> ranks = thread_ranks(3, Seconds(0.05));
  ranks.pop_back();
  run_ranks(ranks, [](const Rank& rank) {
    const Buffer weight(cpu_target(), DType::float32, {2});
    Optimizer optimizer({{.parameters = {{"p", weight.view()}}}});
    EXPECT_THROW(optimizer.distribute({.group = rank}), CommunicationError);
  });
}

TEST_P(Threads, ASteadyStepMakesOneCollectiveAndASkippedOneTwo) {
  run(2, [](const Rank& rank) {
    const Param p = param("p", {1, 2});
    Optimizer optimizer = build({{.parameters = {p}}});
    optimizer.distribute({.group = rank});
    const auto calls_of_steps = [&](int steps) {
      const std::int64_t before = rank->traffic.calls;
      for (int t = 0; t < steps; ++t) step(optimizer);
      return rank->traffic.calls - before;
    };
    calls_of_steps(3);
    EXPECT_EQ(calls_of_steps(3), 3);
    if (rank->rank() == 1) p.gradient.fill(kNan);
    const std::int64_t skipped = calls_of_steps(1);
    p.gradient.upload({1, 2});
    EXPECT_EQ(skipped + calls_of_steps(3), 2 + 3);
  });
}

TEST_P(Threads, AnErrorOnOneRankIsThrownOnAllAndChangesNothing) {
  for (const bool averaged : {false, true}) {
    run(3, [averaged](const Rank& rank) {
      const Param p = param("p", {3, 4});
      Optimizer optimizer = build({{.parameters = {p}}});
      optimizer.distribute({.group = rank, .data = averaged ? rank : nullptr});
      step(optimizer);
      const auto state = [&] {
        return joined(p.weight.download(),
                      Buffer(target(), optimizer.state(0)->moments[0]).download());
      };
      const Values before = state();
      const std::string error = error_from<StepError>([&] {
        for (int t = 0; t <= target().lag; ++t) {
          if (rank->rank() == 1) {
            optimizer.abort_step(StepError("The loader broke."));
          } else {
            optimizer.step();
          }
        }
      });
      EXPECT_TRUE(contains(error, {"The loader broke."})) << rank->rank();
      EXPECT_TRUE(same(state(), before));
    });
  }
}

TEST(Failures, ABadArgumentOnOneRankIsThrownOnAllAndTheNextStepWorks) {
  run_ranks(2, [](const Rank& rank) {
    const Param p{"p", {cpu_target(), DType::float32, {2}}, {cpu_target(), DType::float32, {2}}};
    p.gradient.upload({3, 4});
    Optimizer optimizer({{.parameters = {p}}});
    optimizer.distribute({.group = rank});
    const auto bad_step = [&] {
      optimizer.step({.grad_multiplier = rank->rank() == 1 ? kNan : 1});
    };
    EXPECT_TRUE(contains(error_from<ArgumentError>(bad_step), {"grad_multiplier"}));
    EXPECT_TRUE(same(p.weight.download(), {0, 0}));
    optimizer.step();
    EXPECT_EQ(optimizer.report()->step, 1);
    EXPECT_EQ(optimizer.report()->grad_norm, 5);
  });
}

#ifdef HALFSTEP_TESTS_EMULATE_CUDA
TEST(Costs, RanksThatReachTheGpuTakeASteadyStepWithNoHostWait) {
  const Site site = sites().back();
  std::barrier raise_on_all_ranks(2);
  run_ranks(site.ranks(2), [&](const Rank& rank) {
    const Param p{"p", {site.target, DType::bfloat16, {1}}, {site.target, DType::bfloat16, {1}}};
    p.gradient.fill(3 + rank->rank());
    Optimizer optimizer({{.parameters = {p}}}, {.max_grad_norm = 1});
    optimizer.distribute({.group = rank}, {slice(2, rank->rank(), rank->rank() + 1)});
    for (int t = 0; t < 4; ++t) optimizer.step();
    std::ignore = optimizer.report();

    raise_on_all_ranks.arrive_and_wait();
    const emulator::Counters before = emulator::counters();
    raise_on_all_ranks.arrive_and_wait();
    optimizer.step();
    raise_on_all_ranks.arrive_and_wait();
    EXPECT_EQ(emulator::counters().host_waits, before.host_waits);
    EXPECT_EQ(emulator::counters().kernels_run, before.kernels_run);
    raise_on_all_ranks.arrive_and_wait();
    EXPECT_EQ(optimizer.report()->grad_norm, 5);
  });
}
#endif

}  // namespace
}  // namespace halfstep::test
