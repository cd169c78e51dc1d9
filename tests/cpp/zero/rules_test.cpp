// The other rules, and the caller's loss scale, on several ranks.
#include "support/sites.h"
#include "support/zero_model.h"

namespace halfstep::test {
namespace {

TEST_P(Threads, ZeroGivesEveryRuleTheBitsOfOneProcessAsItsMomentsGrow) {
  for (const std::string rule : ZeroModel::kRules) {
    const auto train = [&](const Target& on, const Parallel& parallel) {
      ZeroModel model(on, 0, rule);
      if (parallel.group) model.optimizer.distribute(parallel);
      Values norms;
      for (int t = 0; t < 2; ++t) {
        model.backward(t);
        norms.push_back(model.step().grad_norm);
        model.optimizer.set_hyperparameters(0, ZeroModel::kAllMoments);
      }
      return joined(norms, model.outcome());
    };
    const bool on_cpu = target().device.type == DeviceType::cpu;
    if (!on_cpu && rule != (target().lag == 0 ? "sgd" : "external")) continue;
    const Values alone = train(cpu_target(), {});
    for (int stage = on_cpu ? 1 : 2; stage <= 2; ++stage) {
      const Zero zero{stage, {}, stage == 2, false, ZeroModel::kSmallBuckets};
      run(4 - stage, [&](const Rank& rank) {
        EXPECT_TRUE(same(train(target(), {.group = rank, .zero = zero}), alone)) << rule << stage;
      });
    }
  }
}

TEST_P(Threads, ZeroGivesTheLowPrecisionFormatsTheBitsOfOneProcess) {
  const bool on_cpu = target().device.type == DeviceType::cpu;
  for (const Format& format : kLowPrecisionFormats) {
    if (!on_cpu && format != kLowPrecisionFormats.back()) continue;
    const auto train = [&](const Target& on, const Parallel& parallel) {
      ZeroModel model(on, 0, "adamw", ZeroModel::kSettings, format);
      if (parallel.group) model.optimizer.distribute(parallel);
      for (int t = 0; t < 2; ++t) {
        model.backward(t);
        model.step();
      }
      return model.outcome();
    };
    const Values alone = train(cpu_target(), {});
    for (int stage = on_cpu ? 1 : 2; stage <= 2; ++stage) {
      run(4 - stage, [&](const Rank& rank) {
        EXPECT_TRUE(same(train(target(), {.group = rank, .zero = {.stage = stage}}), alone))
            << to_string(format.moments) << format.master_weights << stage;
      });
    }
  }
}

TEST_P(Threads, AnExternalRuleHasWholeTensorsPartitionedEvenlyAndAllRanksSkipAlike) {
  run(3, [&](const Rank& rank) {
    // In this order, giving each to the least loaded rank would end at 7, 9 and 11 thousand.
    std::vector<Param> params;
    Group group;
    for (const int thousands : {2, 3, 4, 5, 6, 7}) {
      params.push_back(param("", Values(1000 * thousands, rank->rank()), DType::bfloat16));
      group.parameters.push_back(params.back());
    }
    Optimizer optimizer({group}, {.rule = "external"});
    optimizer.distribute({.group = rank, .zero = {.stage = 1}});
    std::int64_t own = 0;
    for (std::size_t i = 0; i < params.size(); ++i) {
      EXPECT_EQ(optimizer.owners(i).size(), 1U);
      own += optimizer.shard(i).value().size();
    }
    EXPECT_EQ(own, 9000);

    optimizer.step({.outer_scale = 2, .overflowed = rank->rank() == 1});
    EXPECT_TRUE(optimizer.report().value().skipped && optimizer.pending().empty());
    optimizer.finish_step();
    optimizer.step({.outer_scale = 2});
    EXPECT_EQ(optimizer.pending().size(), params.size());
    descend(target(), optimizer, 0.5);
    optimizer.finish_step();
    for (const Param& p : params) {
      EXPECT_TRUE(same(p.weight.download(), Values(p.weight.view().elements(), 0.75)));
    }
  });
}

TEST_P(Threads, RanksThatDifferInRuleOrOuterScaleAreRefused) {
  run(2, [&](const Rank& rank) {
    const Param p = param("p", {1});
    Optimizer odd = build({{.parameters = {p}}}, {.rule = rank->rank() == 0 ? "sgd" : "lion"});
    EXPECT_TRUE(contains(error_from<Error>([&] { odd.distribute({rank}); }), {"sgd", "lion"}));

    Optimizer optimizer = build({{.parameters = {p}}});
    optimizer.distribute({rank});
    const auto steps = [&] {
      for (int t = 0; t <= target().lag; ++t) optimizer.step({.outer_scale = 2 + rank->rank()});
    };
    EXPECT_TRUE(contains(error_from<StepError>(steps), {"scale"}));
    EXPECT_TRUE(same(p.weight.download(), {1}));
  });
}

}  // namespace
}  // namespace halfstep::test
