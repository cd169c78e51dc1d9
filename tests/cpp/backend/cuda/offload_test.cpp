// State on the host, for weights on a GPU.
#include "backend/cuda/gpu_backend.h"
#include "trial.h"

namespace halfstep::test {
namespace {

using enum DType;

TEST_P(Offload, TheStateIsOnTheHostAndUpToDateWhenAStepReturns) {
  EXPECT_TRUE(as_on_cpu(gpu, [&](const Target& target) {
    Trial trial(target, small_model(), 1);
    trial.step(0);
    const ParameterState& state = *trial.optimizer->state(0);
    Values seen;
    for (const Tensor* tensor :
         {&state.step, &state.moments[0], &state.moments[1], &*state.master}) {
      EXPECT_EQ(tensor->device, Device{});
      seen = joined(seen, trial.read(*tensor));
    }
    return seen;
  }));
}

TEST_P(Offload, AMasterIsCopiedBeforeTheHostMayEditTheState) {
  EXPECT_TRUE(as_on_cpu(gpu, [&](const Target& target) {
    Trial trial(target, small_model(), 1);
    trial.step(0);
    const Tensor copy = trial.optimizer->master(0);
    Buffer(target, *trial.optimizer->state(0)->master).fill(0);
    return trial.read(copy);
  }));
}

TEST_P(Offload, TheStagingMayGrowWhileTheLastStepsWeightsAreOnTheirWay) {
  EXPECT_TRUE(as_on_cpu(gpu, [&](const Target& target) {
    const Buffer wider(target, float64, {4200});
    wider.upload(Random(2).uniform(4200));
    Trial trial(target, small_model(), 1);
    trial.step(0);
    trial.optimizer->set_gradient(0, wider.view());
    trial.step();
    return trial.outcome();
  }));
}

TEST_P(Offload, ALargeModelIsClippedExactlyAndKeepsEditsOverManyBatches) {
  // Five batches, which is more than are ever on their way. The last mixes dtypes.
  constexpr auto kPerBatch = static_cast<std::int64_t>(cuda::kOffloadBatchBytes / 16);
  const std::vector<Spec> specs{{float64, float64, 4 * kPerBatch - 1000},
                                {bfloat16, bfloat16, 70001},
                                {float16, float16, 40003}};
  const auto scenario = [&](const Target& target) {
    Trial trial(target, specs, 1);
    trial.optimizer->set_stream(stream.get());
    trial.step(0);
    for (const std::size_t i : {1, 2}) trial.weights[i].strided({9000}, {3}).fill(0.25);
    trial.step(0);
    EXPECT_LT(trial.optimizer->report()->clip_coef, 0.01);
    return trial.outcome();
  };
  static const Values expected = scenario(cpu_target());
  EXPECT_TRUE(same(scenario(gpu), expected));
}

}  // namespace
}  // namespace halfstep::test
