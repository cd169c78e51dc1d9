// The kernels on their own.
#include <cmath>

#include "support/target.h"

namespace halfstep::test {
namespace {

using enum DType;
using Views = std::vector<TensorView>;

TEST_P(Api, NormalValuesHaveTheSameBitsOnEveryTargetAndInEveryPart) {
  const Buffer whole(cpu_target(), float32, {6, 301});
  {
    const ForcedIsa plain("baseline");
    Ops().fill_normal(whole.view(), {.name = "w"}, 0.5, 7);
  }
  EXPECT_NEAR(norm_of(whole.download(), 2), 0.5 * std::sqrt(6 * 301), 1);
  const Values expected = whole.strided({4, 290}, {301, 1}, 301 + 5).download();
  const ForcedIsa forced(GetParam().isa);
  Ops ops(GetParam().device);
  for (const DType dtype : kFloatingTypes) {
    for (const Sizes& strides : {Sizes{290, 1}, Sizes{1, 4}}) {
      const Buffer part = Buffer(GetParam(), dtype, {1160}).strided({4, 290}, strides);
      ops.fill_normal(part.view(), {"w", Sizes{6, 301}, {{{1, 5}}, {{5, 295}}}}, 0.5, 7);
      EXPECT_TRUE(same(part.download(), rounded(dtype, expected)));
    }
  }
}

TEST_P(Api, OpsTakeNormsOfEachTensorOfAllAndOverSeveralCalls) {
  const ForcedIsa forced(GetParam().isa);
  Ops ops(GetParam().device);
  Random random(4);
  std::vector<Buffer> buffers{buffer(float32, {}), buffer(float16, {3}).strided({5}, {0}),
                              buffer(bfloat16, random.uniform(8300)).strided({4150}, {2}, 1)};
  for (const DType dtype : kFloatingTypes) buffers.push_back(buffer(dtype, random.uniform(45)));
  Views views;
  Values all;
  for (const Buffer& b : buffers) {
    views.push_back(b.view());
    all = joined(all, b.download());
  }
  for (const double p : {1.0, 2.0, 3.0, kInf}) {
    const double slack = p == 3 ? 1e-6 : 1e-13;
    Values each;
    for (const Buffer& b : buffers)
      each.push_back(b.view().elements() ? norm_of(b.download(), p) : 0);
    EXPECT_TRUE(near(ops.norms(views, p), each, 0, slack)) << p;
    const double total = ops.total_norm(views, p);
    EXPECT_TRUE(near({total}, {norm_of(all, p)}, 0, slack)) << p;
    RunningNorm running(p);
    ops.add_to(running, TensorList(views).subspan(3));
    ops.add_to(running, TensorList(views).first(3));
    EXPECT_TRUE(near({running.value()}, {total}, 0, p == 3 ? slack : 0)) << p;
  }
  EXPECT_EQ(ops.total_norm({}), 0);
  EXPECT_FALSE(ops.has_non_finite(views));
  for (const double bad : {kNan, -kInf}) {
    const Buffer last = buffer(float16, {1, bad});
    views.back() = last.view();
    EXPECT_TRUE(ops.has_non_finite(views));
    EXPECT_TRUE(same({ops.total_norm(views)}, {std::abs(bad)}));
  }
  const Buffer huge = buffer(float64, {1e300});
  EXPECT_FALSE(ops.has_non_finite(Views{huge.view()}));
}

TEST_P(Api, OpsCopyBetweenAllTypesAndLayoutsWithOneRounding) {
  const ForcedIsa forced(GetParam().isa);
  Ops ops(GetParam().device);
  // Ties of both 16-bit types once halved, and what float16 cannot hold.
  const Values odd{2 + 0x1P-7, 2 + 0x3P-7, 2 + 0x1P-10, 2 + 0x3P-10, 2e5, -0.0, kInf, kNan};
  const Values values = joined(joined(odd, Random(5).spread(29, -30, 10)), odd);
  std::vector<Buffer> from, to;
  for (const DType source : kFloatingTypes) {
    for (const DType target : kFloatingTypes) {
      from.push_back(buffer(source, rounded(float32, values)));
      to.emplace_back(GetParam(), target, Sizes{std::ssize(values)});
    }
  }
  from.push_back(buffer(float32, Random(6).uniform(4200)).strided({60, 70}, {1, 60}));
  to.push_back(Buffer(GetParam(), bfloat16, {8400}).strided({60, 70}, {140, 2}));
  Views sources, targets;
  for (const Buffer& b : from) sources.push_back(b.view());
  for (const Buffer& b : to) targets.push_back(b.view());
  ops.copy(targets, sources, 0.5);
  for (std::size_t i = 0; i < to.size(); ++i) {
    EXPECT_TRUE(same(to[i].download(), rounded(targets[i].dtype, scaled(from[i].download(), 0.5))))
        << i;
  }
}

TEST_P(Api, OpsScaleEachTensorOnceAndRefuseBeforeTheyWrite) {
  const ForcedIsa forced(GetParam().isa);
  Ops ops(GetParam().device);
  const Buffer a = buffer(float32, {0x1P100, 0x1P101, 0x1P102, 0x1P103});
  const TensorView even = a.strided({2}, {2}).view(), odd = a.strided({2}, {2}, 1).view();
  ops.scale(Views{even, a.strided({0}, {1}).view(), even, odd}, 0x1P-160);
  const Values expected{0x1P-60, 0x1P-59, 0x1P-58, 0x1P-57};
  EXPECT_TRUE(same(a.download(), expected));

  const auto refusal = [&](const Views& targets, const Views& sources) {
    return error_from<ArgumentError>([&] { ops.copy(targets, sources, 2); });
  };
  const TensorView front = a.strided({2}, {1}).view();
  TensorView integers = front;
  integers.dtype = int16;
  EXPECT_TRUE(contains(refusal({even}, {}), {"1 targets and 0 sources"}));
  EXPECT_TRUE(contains(refusal({even, odd}, {even, a.view()}), {"Target 1", "shape"}));
  EXPECT_TRUE(contains(refusal({even}, {front}), {"share memory"}));
  EXPECT_TRUE(contains(refusal({a.strided({2}, {0}).view()}, {odd}), {"expanded"}));
  EXPECT_TRUE(contains(refusal({even}, {integers}), {"Source 0", "int16"}));
  EXPECT_THROW(RunningNorm(0.5), ArgumentError);
  EXPECT_TRUE(same(a.download(), expected));
}

}  // namespace
}  // namespace halfstep::test
