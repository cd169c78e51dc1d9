// Gradients that halfstep averages or clips itself.
#include <cmath>

#include "support/sites.h"

namespace halfstep::test {
namespace {

TEST_P(Threads, GradientsOfEveryDtypeBecomeTheirMeanRoundedOnce) {
  // Multiples of 1/32, whose sum is exact in float32 but not in bfloat16.
  const auto gradient = [](int rank, std::size_t count) {
    Values values = Random(rank + count).uniform(count, 256);
    for (double& value : values) value = std::trunc(value) / 32;
    return values;
  };
  run(4, [&](const Rank& rank) {
    std::vector<Param> params;
    for (const std::size_t count : {1, 0, 131}) {
      for (const DType dtype : kFloatingTypes) {
        params.push_back(
            param(to_string(dtype) + std::to_string(count), gradient(rank->rank(), count), dtype));
      }
    }
    Optimizer optimizer = build({{.parameters = {params.begin(), params.end()}}});
    optimizer.distribute({.group = rank, .data = rank});
    const Report report = step(optimizer);
    Values all;
    for (const Param& p : params) {
      Values mean(p.gradient.view().elements());
      for (int r = 0; r < 4; ++r) {
        const Values term = gradient(r, mean.size());
        for (std::size_t i = 0; i < mean.size(); ++i) mean[i] += term[i] / 4;
      }
      mean = rounded(p.gradient.view().dtype, mean);
      EXPECT_TRUE(near(p.gradient.download(), mean, 0)) << p.name;
      all = joined(all, mean);
    }
    EXPECT_TRUE(near({report.grad_norm}, {norm_of(all, 2)}, 0, 1e-6));
  });
}

TEST_P(Threads, Float16GradientsNearTheLimitAverageWithoutOverflow) {
  run(3, [](const Rank& rank) {
    const Param p = param("p", {40000, -65504, 0x1P-24}, DType::float16);
    Optimizer optimizer = build({{.parameters = {p}}});
    optimizer.distribute({.group = rank, .data = rank});
    EXPECT_FALSE(step(optimizer).skipped);
    EXPECT_TRUE(same(p.gradient.download(), {40000, -65504, 0x1P-24}));
  });
}

TEST_P(Threads, AStridedGradientIsAveragedByPositionAndNotByAddress) {
  run(2, [](const Rank& rank) {
    const Buffer weight(target(), DType::float32, {2, 3}), room(target(), DType::float32, {20});
    const Buffer gradient = room.strided({2, 3}, rank->rank() == 0 ? Sizes{1, 2} : Sizes{8, 2});
    gradient.upload(scaled({1, 2, 3, 4, 5, 6}, 1 + 2 * rank->rank()));
    Optimizer optimizer = build({{.parameters = {{"p", weight.view(), gradient.view()}}}});
    optimizer.distribute({.group = rank, .data = rank});
    step(optimizer);
    EXPECT_TRUE(same(gradient.download(), {2, 4, 6, 8, 10, 12}));
  });
}

TEST_P(Threads, AGradientOnSomeRanksIsAveragedOverAllAndOneOnNoneIsLeftAlone) {
  run(3, [](const Rank& rank) {
    const Param some = param("some", {9, -12}), none = param("none", {1});
    Optimizer optimizer = build({{.parameters = {some, none}}});
    optimizer.distribute({.group = rank, .data = rank});
    optimizer.clear_gradient(1);
    if (rank->rank() != 1) optimizer.clear_gradient(0);
    EXPECT_EQ(step(optimizer).grad_norm, 5);

    const Param alone = param("some", {3, -4});
    Optimizer reference = build({{.parameters = {alone}}});
    step(reference);
    EXPECT_TRUE(same(some.weight.download(), alone.weight.download()));
    EXPECT_TRUE(same(none.weight.download(), {1}));
    EXPECT_EQ(optimizer.state(1), nullptr);
  });
}

TEST_P(Threads, AGroupWithItsOwnDataRanksIsAveragedOverThose) {
  const std::vector<Rank> pairs[2] = {GetParam().ranks(2), GetParam().ranks(2)};
  run(4, [&](const Rank& rank) {
    const int r = rank->rank();
    const Param dense = param("dense", {2.0 * r + 3}), expert = param("expert", {r + 1.0});
    Optimizer optimizer = build({{.parameters = {dense}}, {.parameters = {expert}}});
    optimizer.distribute({rank, rank, {nullptr, pairs[r % 2][r / 2]}}, {{}, {.instance = r % 2}});
    EXPECT_EQ(step(optimizer).grad_norm, 7);
    EXPECT_TRUE(same(dense.gradient.download(), {6}));
    EXPECT_TRUE(same(expert.gradient.download(), {2.0 + r % 2}));
  });
}

TEST(Averaging, LargeGradientsCrossSeveralBuckets) {
  run_ranks(2, [](const Rank& rank) {
    constexpr std::int64_t kFirst = (5 << 20) + 3, kCount = (9 << 20) + 1;  // 36 MiB.
    std::vector<float> weights(kCount), gradients(kCount);
    float* gradient = gradients.data();
    const int factor = 1 + 2 * rank->rank();
    for (int i = 0; i < kCount; ++i) gradient[i] = static_cast<float>(i % 8191 * factor);
    const auto part = [&](const char* name, std::int64_t begin, std::int64_t end) {
      return Parameter{name,
                       {&weights[begin], DType::float32, {end - begin}},
                       TensorView{gradient + begin, DType::float32, {end - begin}}};
    };
    Optimizer optimizer({{.parameters = {part("a", 0, kFirst), part("b", kFirst, kCount)}}});
    optimizer.distribute({.group = rank, .data = rank});
    optimizer.step();
    int wrong = 0;
    for (int i = 0; i < kCount; ++i) wrong += gradient[i] != static_cast<float>(i % 8191 * 2);
    EXPECT_EQ(wrong, 0);
  });
}

TEST_P(Threads, ClippingAloneUsesTheUnsplitNormAndMakesNoState) {
  run(2, [](const Rank& rank) {
    const int r = rank->rank();
    const Param split = param("split", {r == 0 ? 3.0 : -4.0}), bias = param("bias", {12});
    const Param unused = param("unused", {1});
    Optimizer optimizer = build({{.parameters = {split, bias, unused}}});
    optimizer.clear_gradient(2);
    optimizer.distribute({.group = rank}, {slice(2, r, r + 1), {}, {}});
    EXPECT_EQ(optimizer.grad_norms(), (std::vector<std::optional<double>>{5, 12, std::nullopt}));
    EXPECT_EQ(optimizer.clip_gradients(100, 1), 19);
    EXPECT_EQ(optimizer.clip_gradients(100, kInf), 12);
    EXPECT_EQ(optimizer.clip_gradients(6.5), 13);
    EXPECT_TRUE(near(joined(split.gradient.download(), bias.gradient.download()),
                     {r == 0 ? 1.5 : -2, 6}, 0, 1e-6));
    EXPECT_EQ(optimizer.state(0), nullptr);
  });
}

}  // namespace
}  // namespace halfstep::test
