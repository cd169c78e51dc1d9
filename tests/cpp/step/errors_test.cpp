// A refused call names what is wrong and changes nothing.
#include "support/target.h"

namespace halfstep::test {
namespace {

using enum DType;
using Positions = std::vector<std::optional<std::size_t>>;
template <class T>
using Cases = std::vector<std::pair<std::string, T>>;

template <class E = ArgumentError>
testing::AssertionResult refused(const std::vector<std::string>& words,
                                 const std::function<void()>& call) {
  return contains(error_from<E>(call), words);
}

TEST_P(Api, BadHyperparametersAreRefusedAtTheStartAndLater) {
  const Param a = param("a", float32, {1}, {1});
  Optimizer optimizer = build({a}, {.lr = 0.5});
  const Cases<Hyperparameters> cases{{"lr", {.lr = -1}},
                                     {"lr", {.lr = kNan}},
                                     {"lr", {.lr = kInf}},
                                     {"beta1", {.beta1 = 1}},
                                     {"beta2", {.beta2 = -0.1}},
                                     {"eps", {.eps = -1}},
                                     {"weight_decay", {.weight_decay = kNan}}};
  for (const auto& bad : cases) {
    EXPECT_TRUE(refused({bad.first, "group 0"}, [&] { build({a}, bad.second); }));
    EXPECT_TRUE(refused({bad.first}, [&] { optimizer.set_hyperparameters(0, bad.second); }));
  }
  EXPECT_TRUE(refused({"lr", "-2"}, [&] { optimizer.set_lr(-2); }));
  EXPECT_EQ(optimizer.lr(), 0.5);
}

TEST_P(Api, BadOptionsAreRefused) {
  const Param a = param("a", float32, {1}, {1});
  const Cases<Options> cases{{"max_grad_norm", {.max_grad_norm = 0}},
                             {"max_grad_norm", {.max_grad_norm = kNan}},
                             {"norm_type", {.norm_type = 0.5}},
                             {"loss_scale", {.loss_scale = 0.0}},
                             {"loss_scale", {.loss_scale = kInf}},
                             {"loss_scale", {.loss_scale = std::shared_ptr<DynamicLossScale>()}},
                             {"max_skipped_steps", {.max_skipped_steps = 0}}};
  for (const auto& bad : cases)
    EXPECT_TRUE(refused({bad.first}, [&] { build({a}, {}, bad.second); }));
  EXPECT_TRUE(refused({"empty"}, [] { build_groups({}); }));
}

TEST_P(Api, UnfitWeightsAreRefusedByName) {
  const Buffer storage = buffer(float32, Values(8));
  void* data = storage.view().data;
  const Device device = GetParam().device;
  const Cases<TensorView> cases{
      {"int16", {data, int16, {2}, {}, device}},
      {"no memory", {nullptr, float32, {2}, {}, device}},
      {"multiple of 4", {static_cast<char*>(data) + 2, float32, {2}, {}, device}},
      {"[-1]", {data, float32, {-1}, {}, device}},
      {"2^48", {data, float32, {1LL << 40, 1LL << 40}, {}, device}},
      {"strides", {data, float32, {2, 2}, {1}, device}},
      {"share memory", {data, float32, {2, 2}, {0, 1}, device}},
      {"cuda:7", {data, float32, {2}, {}, {DeviceType::cuda, 7}}}};
  for (const auto& bad : cases) {
    EXPECT_TRUE(refused({bad.first, "'param_groups[0][1]'"},
                        [&] { build({{"fit", storage.view()}, {.weight = bad.second}}); }));
  }
}

TEST_P(Api, RefusedCallsLeaveTheRunAsItWas) {
  const Param a = param("a", bfloat16, {1, 2}, {1, 1}), b = param("b", bfloat16, {1, 2}, {1, 1});
  Optimizer tried = build({a}), steady = build({b});
  step(tried);
  step(steady);
  const Buffer longer = buffer(bfloat16, {1, 2, 3}), integers = buffer(int16, {1, 2});
  const Param wider = param("a", float32, {1, 2}, {1, 1});

  EXPECT_TRUE(
      refused<StepError>({"'a'", "[2]", "[3]"}, [&] { tried.set_gradient(0, longer.view()); }));
  EXPECT_TRUE(
      refused<StepError>({"'a'", "int16"}, [&] { tried.set_gradient(0, integers.view()); }));
  EXPECT_TRUE(
      refused<StepError>({"'a'", "float32"}, [&] { tried.set_weight(0, wider.weight.view()); }));
  EXPECT_TRUE(refused<StepError>({"'a'", "float32"},
                                 [&] { tried.regroup({{.parameters = {wider}}}, Positions{0}); }));
  EXPECT_TRUE(
      refused({"'a'", "two"}, [&] { tried.regroup({{.parameters = {a, b}}}, Positions{0, 0}); }));
  EXPECT_TRUE(refused({"no parameter 1"}, [&] { tried.clear_gradient(1); }));
  EXPECT_TRUE(
      refused({"no parameter 1"}, [&] { tried.make_state(std::vector<std::size_t>{0, 1}); }));
  EXPECT_TRUE(refused({"no group 1"}, [&] { tried.set_hyperparameters(1, {}); }));
  EXPECT_TRUE(refused({"grad_multiplier"}, [&] { tried.step({.grad_multiplier = kNan}); }));
  EXPECT_TRUE(refused({"threads"}, [&] { tried.step({.threads = -1}); }));
  EXPECT_TRUE(refused({"loss scale", "-1"}, [&] { tried.override_loss_scale(-1); }));
  EXPECT_TRUE(refused({"-1"}, [&] { tried.set_run_state({.steps = -1}); }));
  EXPECT_TRUE(
      refused({"override"}, [&] { tried.set_run_state({.steps = 9, .loss_scale_override = 0}); }));

  EXPECT_EQ(step(tried).step, step(steady).step);
  EXPECT_TRUE(same(snapshot(tried), snapshot(steady)));
}

TEST_P(Api, OverlappingWeightsAreRefusedWhileBothHaveGradients) {
  const Buffer storage = buffer(float32, {1, 2, 3}), gradient = buffer(float32, {1, 1});
  const Param low{"low", storage.strided({2}, {}), gradient};
  const Param high{"high", storage.strided({2}, {}, 1), gradient};
  Optimizer optimizer = build({low, high});
  for (int attempt = 0; attempt < 2; ++attempt) {
    EXPECT_TRUE(refused<StepError>({"'low'", "'high'"}, [&] { optimizer.step(); }));
  }
  EXPECT_EQ(storage.download(), (Values{1, 2, 3}));
  optimizer.clear_gradient(1);
  EXPECT_EQ(step(optimizer).step, 1);
}

TEST(Backends, TheEnvironmentPicksAmongTheAvailableInstructionSets) {
  const ForcedIsa unset("");
  const Backends found = backends();
  EXPECT_EQ(found.cpu, found.cpu_available.front());
  EXPECT_EQ(found.cpu_available.back(), "baseline");
  for (const std::string& isa : found.cpu_available) {
    const ForcedIsa forced(isa);
    EXPECT_EQ(backends().cpu, isa);
  }
}

TEST(Backends, AnUnknownInstructionSetIsRefusedWithTheChoices) {
  const ForcedIsa forced("mmx");
  EXPECT_TRUE(refused({"HALFSTEP_ISA", "mmx", "baseline"}, [] { backends(); }));
  EXPECT_TRUE(refused({"HALFSTEP_ISA"}, [] { std::ignore = Optimizer({Group{}}); }));
}

}  // namespace
}  // namespace halfstep::test
