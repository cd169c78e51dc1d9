// Weights, moments and norms against a float64 reference, and against one pinned run.
#include <algorithm>
#include <cmath>

#include "support/float_modes.h"
#include "support/target.h"

namespace halfstep::test {
namespace {

using enum DType;

/// AdamW as the paper writes it.
struct Reference {
  explicit Reference(const Values& weights) : w(weights), m(weights.size()), v(weights.size()) {}

  void update(const Values& gradient, const Hyperparameters& h) {
    ++t;
    const double bias1 = 1 - std::pow(h.beta1, t), bias2 = 1 - std::pow(h.beta2, t);
    for (std::size_t i = 0; i < w.size(); ++i) {
      const double g = h.maximize ? -gradient[i] : gradient[i];
      m[i] = h.beta1 * m[i] + (1 - h.beta1) * g;
      v[i] = h.beta2 * v[i] + (1 - h.beta2) * g * g;
      w[i] -= h.lr * (m[i] / bias1 / (std::sqrt(v[i] / bias2) + h.eps) + h.weight_decay * w[i]);
    }
  }

  Values w, m, v;
  int t = 0;
};

double clip_coef(double limit, double norm) { return std::min(1.0, limit / (norm + 1e-6)); }

TEST_P(Api, TwoHundredStepsOfMixedDtypesMatchTheReference) {
  constexpr int kSteps = 200;
  constexpr std::size_t kCount = 53;
  constexpr double kScale = 256, kLimit = 8;
  Random random(1);
  std::vector<Group> groups{
      {.hyperparameters = {.weight_decay = 0.1}},
      {.hyperparameters = {.beta1 = 0.8, .beta2 = 0.95, .eps = 1e-3, .maximize = true}}};
  std::vector<Param> params;
  std::vector<Reference> references;
  for (const DType gradient : kFloatingTypes) {
    for (const DType weight : kFloatingTypes) {
      params.push_back(
          {"", buffer(weight, random.uniform(kCount)), buffer(gradient, Values(kCount))});
      groups[references.size() / 8].parameters.push_back(params.back());
      references.emplace_back(params.back().weight.download());
    }
  }
  Optimizer optimizer = build_groups(groups, {.max_grad_norm = kLimit, .loss_scale = kScale});

  int clipped = 0;
  for (int t = 0; t < kSteps; ++t) {
    optimizer.set_lr(0.01 * (kSteps - t) / kSteps);
    Values all;
    for (const Param& p : params) {
      p.gradient.upload(random.uniform(kCount, t % 2 == 0 ? kScale : kScale / 4));
      all = joined(all, p.gradient.download());
    }
    const double norm = norm_of(all, 2) / kScale, coef = clip_coef(kLimit, norm);
    for (std::size_t i = 0; i < params.size(); ++i) {
      references[i].update(scaled(params[i].gradient.download(), coef / kScale),
                           optimizer.hyperparameters(i / 8));
    }
    const Report report = step(optimizer);
    ASSERT_TRUE(near({report.grad_norm, report.clip_coef}, {norm, coef}, 0, 1e-14)) << t;
    clipped += coef < 1 ? 1 : 0;
  }
  EXPECT_EQ(clipped, kSteps / 2);

  for (std::size_t i = 0; i < params.size(); ++i) {
    SCOPED_TRACE(i);
    // A step adds about three roundings to a weight of size 1 and to the second moment. The first
    // moment forgets them after ten steps. In float64 the reference rounds as much.
    const DType dtype = params[i].weight.view().dtype;
    const double rounding = 3 * (dtype == float64 ? 0x1P-52 : 0x1P-24);
    const Values master = read(optimizer.master(i));
    EXPECT_TRUE(near(master, references[i].w, kSteps * rounding));
    EXPECT_TRUE(near(read(optimizer.state(i)->moments[0]), references[i].m, 10 * rounding));
    EXPECT_TRUE(near(read(optimizer.state(i)->moments[1]), references[i].v, 0, kSteps * rounding));
    const double half_unit = dtype == float16 ? 0x1P-11 : dtype == bfloat16 ? 0x1P-8 : 0;
    EXPECT_TRUE(near(params[i].weight.download(), master, 0x1P-14 * half_unit, half_unit));
  }
}

// The hash holds on every machine and back end. A change to it breaks the promise that a saved run
// resumes bit for bit.
TEST_P(Api, ASeededRunGivesThePinnedBitsUnderAnyConditions) {
  for (const Conditions& conditions : kConditions) {
    Random random(2);
    Values results;
    std::vector<Param> params;
    for (const DType weight : kFloatingTypes) {
      for (const DType gradient : kFloatingTypes) {
        const std::size_t count = params.size() % 5 == 0 ? 4096 + 51 : 51;
        const Buffer weights = buffer(weight, random.spread(count, -26, 2));
        params.push_back({"", weights, buffer(gradient, random.spread(count, -70, 8))});
      }
    }
    for (const double p : {1.0, 2.0, 3.0, kInf}) {
      const Under under(conditions);
      Optimizer optimizer = build({params.begin(), params.end()}, {.lr = 0.01},
                                  {.max_grad_norm = 0.3, .norm_type = p, .loss_scale = 100.0});
      for (int t = 0; t < 2; ++t) {
        results.push_back(step(optimizer, {.threads = conditions.threads}).grad_norm);
      }
      ASSERT_TRUE(under.in_force());
      std::fesetenv(FE_DFL_ENV);  // Reading widens subnormals.
      results = joined(results, snapshot(optimizer));
    }
    ASSERT_EQ(hash_of(results), 0xDBA55B6EE54AEC77U) << conditions.name;
  }
}

TEST_P(Api, TheNormOfALargeTensorLosesNoDigits) {
#ifdef HALFSTEP_TESTS_EMULATE_CUDA
  const std::int64_t count = GetParam().device.type == DeviceType::cuda ? 3'000'000 : 300'000'000;
#else
  const std::int64_t count = 300'000'000;
#endif
  const Param large{"large", Buffer(GetParam(), bfloat16, {count}),
                    buffer(float32, {0.001}).strided({count}, {0})};
  // A skipped step still measures each group, and leaves gigabytes of state untouched.
  const Param spoiler = param("spoiler", float32, {0}, {kNan});
  Optimizer optimizer = build_groups({{.parameters = {large}}, {.parameters = {spoiler}}});
  optimizer.make_state(std::vector<std::size_t>{0, 1});
  EXPECT_TRUE(near({step(optimizer).groups[0].grad_norm}, {0.001F * std::sqrt(count)}, 0, 1e-12));
}

TEST_P(Api, HugeAndTinyGradientsHaveTheRightNormAndAreNotSkipped) {
  for (const DType dtype : {bfloat16, float32, float64}) {
    for (const double size : {1e30, 1e-30}) {
      for (const double p : {1.0, 2.0, 3.0, kInf}) {
        const Param a = param("a", dtype, Values(67), Random(3).uniform(67, size));
        Optimizer optimizer = build({a}, {.beta1 = 0}, {.max_grad_norm = 1, .norm_type = p});
        const Report report = step(optimizer);
        const double norm = norm_of(a.gradient.download(), p);
        EXPECT_FALSE(report.skipped);
        EXPECT_TRUE(near({report.grad_norm}, {norm}, 0, p == 3 ? 1e-11 : 1e-14)) << p;
        EXPECT_TRUE(near(read(optimizer.state(0)->moments[0]),
                         scaled(a.gradient.download(), clip_coef(1, norm)), 0, 0x1P-22));
      }
    }
  }
}

TEST_P(Api, EveryNormClipsAllDtypesTogether) {
  for (const double p : {1.0, 1.5, 2.0, 3.0, kInf}) {
    Random random(4);
    std::vector<Param> params;
    Values gradients, applied;
    for (const DType dtype : kFloatingTypes) {
      params.push_back(param("", dtype, Values(4200), random.uniform(4200, 5)));
      gradients = joined(gradients, params.back().gradient.download());
    }
    Optimizer optimizer = build({params.begin(), params.end()}, {.beta1 = 0},
                                {.max_grad_norm = 2, .norm_type = p, .loss_scale = 1.0});
    EXPECT_TRUE(near({step(optimizer).grad_norm}, {norm_of(gradients, p)}, 0, 1e-12)) << p;
    // With beta1 = 0, the first moment is the clipped gradient.
    for (std::size_t i = 0; i < 4; ++i)
      applied = joined(applied, read(optimizer.state(i)->moments[0]));
    EXPECT_NEAR(norm_of(applied, p), 2, 1e-6) << p;
  }
}

TEST_P(Api, GroupsAreClippedByTheirOwnNormsOnlyIfAsked) {
  for (const bool per_group : {false, true}) {
    const Param a = param("a", float32, {0, 0}, {3, 4}), b = param("b", float32, {0}, {12});
    Optimizer optimizer = build_groups({{"small", {}, {a}}, {"big", {}, {b}}},
                                       {.max_grad_norm = 6, .clip_per_group = per_group});
    const Report report = step(optimizer);
    const Values coefs = per_group ? Values{1, clip_coef(6, 12)} : Values(2, clip_coef(6, 13));
    EXPECT_EQ(report.groups.at(1).name, "big");
    EXPECT_EQ((Values{report.grad_norm, report.groups[0].grad_norm, report.groups[1].grad_norm}),
              (Values{13, 5, 12}));
    EXPECT_EQ((Values{report.groups[0].clip_coef, report.groups[1].clip_coef}), coefs);
    EXPECT_EQ(report.clip_coef, coefs[1]);
    EXPECT_TRUE(
        near(read(optimizer.state(0)->moments[0]), scaled({0.3, 0.4}, coefs[0]), 0, 0x1P-22));
  }
}

TEST_P(Api, StepsFarUnderABFloat16UnitAddUpAsInFloat32) {
  const Param narrow = param("narrow", bfloat16, Values(35, 1), Values(35, 1));
  const Param wide = param("wide", float32, Values(35, 1), Values(35, 1));
  Optimizer optimizer = build({narrow, wide}, {.lr = 1e-5, .weight_decay = 0});
  for (int t = 0; t < 2000; ++t) optimizer.step();
  EXPECT_TRUE(same(read(optimizer.master(0)), wide.weight.download()));
  EXPECT_TRUE(near(wide.weight.download(), Values(35, 0.98), 2000 * 0x1P-25));
  EXPECT_TRUE(same(narrow.weight.download(), rounded(bfloat16, Values(35, 0.98))));
}

TEST_P(Api, APowerOfTwoLossScaleChangesNoBit) {
  const auto run = [](double scale) {
    Random random(5);
    const Param a = param("a", float16, random.uniform(99), Values(99));
    Optimizer optimizer = build({a}, {}, {.max_grad_norm = 1, .loss_scale = scale});
    Values norms;
    for (int t = 0; t < 10; ++t) {
      a.gradient.upload(scaled(rounded(float16, random.spread(99, -12, 2)), scale));
      norms.push_back(step(optimizer).grad_norm);
    }
    return joined(norms, snapshot(optimizer));
  };
  EXPECT_TRUE(same(run(0x1P8), run(1)));
  EXPECT_TRUE(same(run(0x1P12), run(1)));
}

TEST_P(Api, TheGradientMultiplierAppliesBeforeTheNorm) {
  const Param a = param("a", float32, {1, 1}, {12, 16}), b = param("b", float32, {1, 1}, {3, 4});
  Optimizer multiplied = build({a}, {}, {.max_grad_norm = 2});
  Optimizer plain = build({b}, {}, {.max_grad_norm = 2});
  EXPECT_EQ(step(multiplied, {.grad_multiplier = 0.25}).grad_norm, 5);
  step(plain);
  EXPECT_TRUE(same(snapshot(multiplied), snapshot(plain)));
}

}  // namespace
}  // namespace halfstep::test
