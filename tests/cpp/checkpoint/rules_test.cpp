// Each rule's state in a checkpoint.
#include "common.h"
#include "support/zero_model.h"

namespace halfstep::test {
namespace {

void train(ZeroModel& model, int seed, const std::optional<Hyperparameters>& settings = {}) {
  if (settings) model.optimizer.set_hyperparameters(0, *settings);
  model.backward(seed);
  model.step();
}

TEST_P(Checkpoints, EveryRuleGoesOnBitForBitWithItsOwnSlotsAndSettings) {
  const std::vector<std::vector<std::string>> slots{
      {"master", "exp_avg", "exp_avg_sq", "max_exp_avg_sq"},
      {"master", "momentum_buffer"},
      {"master", "exp_avg"},
      {"master"}};
  const bool on_cpu = target().device.type == DeviceType::cpu;
  for (std::size_t r = 0; r < slots.size(); ++r) {
    const std::string rule = ZeroModel::kRules.at(r);
    if (!on_cpu && rule != (target().lag == 0 ? "adamw" : "external")) continue;
    const Scratch folder;
    ZeroModel unbroken(cpu_target(), 0, rule, ZeroModel::kAllMoments);
    train(unbroken, 0);
    save(folder, {&unbroken.optimizer});
    train(unbroken, 1);
    const Values expected = unbroken.outcome();
    const CheckpointSummary summary = inspect_checkpoint(folder);
    EXPECT_EQ(summary.rule, rule);
    EXPECT_EQ(summary.tensors.at(0).slots, slots[r]);

    run(2, [&](const Rank& rank) {
      ZeroModel model(target(), 1, rule);
      model.optimizer.distribute({.group = rank, .zero = {.stage = 1}});
      load(folder, {&model.optimizer});
      train(model, 1);
      save(folder, {&model.optimizer});
    });
    ZeroModel last(cpu_target(), 2, rule);
    load(folder, {&last.optimizer});
    EXPECT_TRUE(same(last.outcome(), expected)) << rule;
  }
}

TEST(RuleCheckpoints, MomentumThatIsTurnedOnOrOffAroundASaveGoesOnAsItWould) {
  const Hyperparameters on = ZeroModel::kAllMoments, off = ZeroModel::kSettings;
  for (const auto& [stepped, saved] : {std::pair(on, off), {off, on}}) {
    const Scratch folder;
    ZeroModel unbroken(cpu_target(), 0, "sgd");
    train(unbroken, 0, stepped);
    unbroken.optimizer.set_hyperparameters(0, saved);
    save(folder, {&unbroken.optimizer});
    train(unbroken, 1, on);
    for (const bool used : {false, true}) {
      ZeroModel model(cpu_target(), 1, "sgd");
      if (used) train(model, 2, on);
      load(folder, {&model.optimizer});
      train(model, 1, on);
      EXPECT_TRUE(same(model.outcome(), unbroken.outcome())) << stepped.momentum << ", " << used;
    }
  }
}

TEST(RuleCheckpoints, AnotherRuleTakesOnlyTheMastersAndAnExportRoundsAsTheRunDid) {
  const Scratch folder;
  const Param p{"w", {cpu_target(), DType::bfloat16, {1}}, {cpu_target(), DType::bfloat16, {1}}};
  p.weight.fill(1);
  p.gradient.fill(-1);
  Optimizer external({{.parameters = {p}}}, {.rule = "external"});
  external.step();
  descend(cpu_target(), external, 0x1P-8);  // To a tie, which the fused rules round up.
  external.finish_step();
  EXPECT_TRUE(same(p.weight.download(), {1}));
  save(folder, {&external});
  export_model(folder, folder / "model.safetensors");
  EXPECT_TRUE(same(array_in(folder / "model.safetensors", "w"), {1}));
  p.weight.fill(0);
  load(folder, {.has_model = true, .tensors = {{{.name = "w"}, p.weight.view()}}});
  EXPECT_TRUE(same(p.weight.download(), {1}));

  Optimizer lion({{.parameters = {p}}}, {.rule = "lion"});
  EXPECT_TRUE(contains(error_from<CheckpointError>([&] { load(folder, {&lion}); }),
                       {"external", "lion", "`moments`"}));
  load(folder, {&lion}, {.moments = false});
  EXPECT_TRUE(same(Buffer(cpu_target(), lion.master(0)).download(), {1 + 0x1P-8}));
}

}  // namespace
}  // namespace halfstep::test
