// Factors that the caller has put on gradients, and questions about their means.
#include <cmath>

#include "support/sites.h"

namespace halfstep::test {
namespace {

constexpr Hyperparameters kDescent{.lr = 1, .weight_decay = 0};
Options plain_sgd() { return {.rule = "sgd", .loss_scale = 1.0}; }

TEST_P(Threads, EachGradientCountsTimesItsFactorAndIsNotWritten) {
  for (const Values& factors : {Values{0.5, 0.5}, {0.25, -2}, {0, 3}, {0, 0}}) {
    const Param a = param("a", {3, 4}, DType::float16), b = param("b", {12});
    Optimizer optimizer = build({{.hyperparameters = kDescent, .parameters = {a, b}}}, plain_sgd());
    optimizer.set_gradient_factors(factors, 0.125);
    const Report report = step(optimizer);
    EXPECT_TRUE(near({report.grad_norm}, {8 * std::hypot(5 * factors[0], 12 * factors[1])}, 1e-12));
    EXPECT_EQ(report.clip_coef, 0.125);
    EXPECT_TRUE(same(a.weight.download(), {1 - 3 * factors[0], 1 - 4 * factors[0]}));
    EXPECT_TRUE(near(b.weight.download(), {1 - 12 * factors[1]}, 1e-6));
    EXPECT_TRUE(same(joined(a.gradient.download(), b.gradient.download()), {3, 4, 12}));
  }
}

TEST_P(Threads, AFactorThatIsNaNSkipsTheStep) {
  const Param p = param("p", {3});
  Optimizer optimizer = build({{.parameters = {p}}});
  optimizer.set_gradient_factors({std::nan("")});
  EXPECT_TRUE(step(optimizer).skipped);
  EXPECT_TRUE(same(p.weight.download(), {1}));
}

TEST_P(Threads, StagesWithFactorsOfTheirOwnShareOneNorm) {
  for (const double order : {1.0, 2.0, 3.0, kInf}) {
    run(2, [&](const Rank& rank) {
      const Param p = param("stage" + std::to_string(rank->rank()), {1, -2});
      Options options = plain_sgd();
      options.norm_type = order;
      Optimizer optimizer = build({{.hyperparameters = kDescent, .parameters = {p}}}, options);
      optimizer.distribute({.group = rank});
      const double factor = rank->rank() == 0 ? 0.5 : 4;
      optimizer.set_gradient_factors({factor});
      EXPECT_TRUE(near({step(optimizer).grad_norm}, {norm_of({0.5, -1, 4, -8}, order)}, 1e-6));
      EXPECT_TRUE(same(p.weight.download(), {1 - factor, 1 + 2 * factor}));
    });
  }
}

TEST_P(Threads, OneRankAsksForAMeanWhileTheOthersStep) {
  constexpr std::size_t kCount = 9000;  // Each rank has a shard.
  for (const int stage : {0, 1, 2}) {
    run(3, [&](const Rank& rank) {
      const Param p = param("p", Values(kCount, 1 + rank->rank()), DType::bfloat16);
      p.weight.fill(8 + rank->rank());
      Optimizer optimizer = build({{.hyperparameters = kDescent, .parameters = {p}}}, plain_sgd());
      optimizer.distribute({.group = rank, .data = rank, .zero = {.stage = stage}});
      if (rank->rank() == 1) {
        EXPECT_TRUE(near({optimizer.mean_norms(1)[0].value_or(0)}, {2.0 * kCount}, 2e-12 * kCount));
        const auto mean = optimizer.mean_gradient(0);
        EXPECT_TRUE(mean && mean->elements() == kCount && mean->dtype == DType::float32);
      }
      optimizer.set_gradient_factors({0.5});
      step(optimizer);
      EXPECT_TRUE(same(p.weight.download(), Values(kCount, 7))) << stage;
    });
  }
}

TEST_P(Threads, AGradientThatOneRankReplacedByTheMeanIsRefused) {
  for (const int stage : {0, 1, 2}) {
    run(2, [&](const Rank& rank) {
      const Param p = param("p", {1, 2});
      Optimizer optimizer = build({{.hyperparameters = kDescent, .parameters = {p}}}, plain_sgd());
      optimizer.distribute({.group = rank, .data = rank, .zero = {.stage = stage}});
      const Tensor mean = optimizer.mean_gradient(0).value();
      if (rank->rank() == 1) {
        optimizer.note_gradient_replaced(0);
        optimizer.set_gradient(0, mean);
      }
      EXPECT_NE(error_of_step<StepError>(optimizer).find("not alike"), std::string::npos);
      EXPECT_TRUE(same(p.weight.download(), {1, 1}));
    });
  }
}

TEST_P(Threads, Stage2RefusesAGradientThatOneRankDroppedAfterSendingIt) {
  run(2, [](const Rank& rank) {
    const Param p = param("p", {1, 2});
    Optimizer optimizer = build({{.hyperparameters = kDescent, .parameters = {p}}}, plain_sgd());
    optimizer.distribute({.group = rank, .zero = {.stage = 2}});
    optimizer.gradient_ready(0, p.gradient.view());
    optimizer.end_backward();
    if (rank->rank() == 1) optimizer.discard_gradients();
    EXPECT_NE(error_of_step<StepError>(optimizer).find("on some ranks only"), std::string::npos);
    EXPECT_TRUE(same(p.weight.download(), {1, 1}));
  });
}

}  // namespace
}  // namespace halfstep::test
