// A step that is captured in a CUDA graph, and replayed.
#include "trial.h"

namespace halfstep::test {
namespace {

using enum DType;

/// Captures a step on one round's gradients. On the CPU, a replay is simply another step.
class Replay {
 public:
  Replay(Trial& trial, const Stream& stream, int round = 0)
      : trial_(trial), stream_(stream.get()), round_(round) {
    trial.optimizer->set_stream(stream_);
    if (trial.on_gpu()) graph_ = capture(stream_, [&] { trial.step(round); });
  }

  void operator()() const {
    if (graph_) return must(cudaGraphLaunch(graph_.get(), stream_));
    trial_.step(round_);
  }

 private:
  Trial& trial_;
  cudaStream_t stream_;
  int round_;
  Graph graph_;
};

void warm_up(Trial& trial, const Stream& stream) {
  trial.optimizer->set_stream(stream.get());
  trial.step(0);
}

TEST_P(Gpu, ReplaysFollowTheGradientsAndTheLearningRate) {
  EXPECT_TRUE(as_on_cpu(gpu, [&](const Target& target) {
    Trial trial(target, small_model(), 5);
    warm_up(trial, stream);
    trial.optimizer->set_lr(
        0.3);  // While the first step, with its own learning rate, is still queued.
    const Replay replay(trial, stream);
    replay();
    for (int round = 1; round < 5; ++round) {
      trial.copy_gradients(0, round, stream.get());
      trial.optimizer->set_lr(0.01 * round);
      replay();
    }
    return trial.outcome();
  }));
}

TEST_P(Gpu, ReplaysReadTheLearningRateFromItsSource) {
  EXPECT_TRUE(as_on_cpu(gpu, [&](const Target& target) {
    const Buffer single(target, float32, {}), wide(target, float64, {1});
    Trial trial(target, small_model(), 1);
    trial.optimizer->set_lr_source(0, single.view());
    trial.optimizer->set_lr_source(1, wide.view());
    warm_up(trial, stream);
    const Replay replay(trial, stream);
    for (const double lr : {0.1, 0.02, 0.3}) {
      single.fill(lr);
      wide.fill(lr / 3);
      replay();
    }
    return trial.outcome();
  }));
}

TEST_P(Gpu, AReplayWithABadLearningRateChangesNothingAndIsReported) {
  const Buffer lr(gpu, float32, {});
  Trial trial(gpu, small_model(), 1);
  trial.optimizer->set_lr_source(0, lr.view());
  warm_up(trial, stream);
  const Replay replay(trial, stream);
  const Values before = trial.weights[2].download();
  lr.fill(kNan);
  replay();
  EXPECT_TRUE(contains(error_from<Error>([&] { std::ignore = trial.optimizer->report(); }),
                       {"lr", "not finite"}));
  EXPECT_TRUE(same(trial.weights[2].download(), before));
}

TEST_P(Gpu, ReplaysSkipStepsAndMoveTheLossScale) {
  EXPECT_TRUE(as_on_cpu(gpu, [&](const Target& target) {
    const auto scale = std::make_shared<DynamicLossScale>(
        LossScaleSettings{.init_scale = 64, .growth_interval = 2});
    Trial trial(target, small_model(), 3, {.max_grad_norm = 1, .loss_scale = scale});
    trial.gradients[2][1].fill(kInf);
    warm_up(trial, stream);
    const Replay replay(trial, stream);
    Values seen;
    for (const int round : {1, 2, 2, 1, 1}) {
      trial.copy_gradients(0, round, stream.get());
      replay();
      EXPECT_EQ(trial.optimizer->report()->skipped, round == 2);
      seen = joined(seen, trial.outcome());
      seen.push_back(scale->scale());
    }
    return seen;
  }));
}

TEST_P(Gpu, TwoGraphsAndOrdinaryStepsMayTakeTurns) {
  EXPECT_TRUE(as_on_cpu(gpu, [&](const Target& target) {
    Trial trial(target, small_model(), 4);
    warm_up(trial, stream);
    const Replay first(trial, stream, 1), second(trial, stream, 2);
    for (int turn = 0; turn < 3; ++turn) {
      first();
      trial.step(3);
      second();
    }
    return trial.outcome();
  }));
}

TEST_P(Gpu, ASecondCaptureLeavesTheLearningRateOfQueuedReplaysAlone) {
  EXPECT_TRUE(as_on_cpu(gpu, [&](const Target& target) {
    Trial trial(target, small_model(), 2);
    warm_up(trial, stream);
    const Replay first(trial, stream);
    first();
    trial.optimizer->set_lr(0.5);
    const Replay second(trial, stream, 1);
    second();
    return trial.outcome();
  }));
}

TEST_P(Gpu, AGraphFromBeforeARegroupChangesNothingAndIsReported) {
  Trial trial(gpu, small_model(), 1);
  warm_up(trial, stream);
  const Replay stale(trial, stream);
  stale();
  trial.optimizer->regroup(trial.groups, {});  // Which frees all state.
  trial.step(0);
  const Values before = trial.outcome();
  stale();
  EXPECT_TRUE(
      contains(error_from<Error>([&] { std::ignore = trial.optimizer->report(); }), {"graph"}));
  EXPECT_TRUE(same(trial.outcome(), before));
}

TEST_P(Gpu, SettingsThatNeedAnotherFormulaMakeAGraphStale) {
  Trial trial(gpu, small_model(), 1);
  warm_up(trial, stream);
  const Replay stale(trial, stream);
  const Values before = trial.weights[0].download();
  trial.optimizer->set_hyperparameters(0, {.coupled_decay = true});
  stale();
  EXPECT_TRUE(
      contains(error_from<Error>([&] { std::ignore = trial.optimizer->report(); }), {"graph"}));
  EXPECT_TRUE(same(trial.weights[0].download(), before));
}

TEST_P(Gpu, AnExternalRuleCannotBeCaptured) {
  Trial trial(gpu, small_model(), 1, {.rule = "external"});
  warm_up(trial, stream);
  trial.optimizer->finish_step();
  EXPECT_TRUE(contains(error_from<StepError>([&] { Replay(trial, stream); }), {"CUDA graph"}));
}

TEST_P(Either, AFirstStepCannotBeCapturedAndTheOptimizerCarriesOn) {
  EXPECT_TRUE(as_on_cpu(gpu, [&](const Target& target) {
    Trial trial(target, small_model(), 1);
    if (trial.on_gpu()) {
      EXPECT_TRUE(contains(error_from<StepError>([&] { Replay(trial, stream); }), {"CUDA graph"}));
    }
    trial.step(0);
    return trial.outcome();
  }));
}

}  // namespace
}  // namespace halfstep::test
