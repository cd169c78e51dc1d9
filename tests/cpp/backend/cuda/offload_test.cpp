// State on the host, for weights on a GPU.
#include <atomic>
#include <limits>

#include "offload/pinned_pool.h"
#include "trial.h"

namespace halfstep::test {
namespace {

using enum DType;

TEST_P(Offloaded, TheStateIsOnTheHostAndUpToDateWhenAStepReturns) {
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

TEST_P(Offloaded, AMasterIsCopiedBeforeTheHostMayEditTheState) {
  EXPECT_TRUE(as_on_cpu(gpu, [&](const Target& target) {
    Trial trial(target, small_model(), 1);
    trial.step(0);
    const Tensor copy = trial.optimizer->master(0);
    Buffer(target, *trial.optimizer->state(0)->master).fill(0);
    return trial.read(copy);
  }));
}

TEST_P(Offloaded, TheStagingMayGrowWhileTheLastStepsWeightsAreOnTheirWay) {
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

TEST_P(Offloaded, ALargeModelIsClippedExactlyAndKeepsEditsOverManyBatches) {
  // Five batches, which is more than are ever on their way. The last mixes dtypes.
  constexpr auto kPerBatch = static_cast<std::int64_t>(offload::PinnedPool::kMostBufferBytes / 16);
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

constexpr std::int64_t kWindow = Offload::kLeastWindowBytes;

/// Each combination of `gradients`, `overlap` and `path`.
std::vector<Offload> all_offloads() {
  std::vector<Offload> all;
  all.reserve(8);
  for (int bits = 0; bits < 8; ++bits) {
    all.push_back(
        {(bits & 1) != 0, (bits & 2) != 0, (bits & 4) != 0 ? testing::TempDir() : "", kWindow});
  }
  return all;
}

Options options_for(const Target& target, const Offload& offload) {
  Options options{.max_grad_norm = 1, .loss_scale = 4.0, .ema = Ema{0.5}};
  if (target.device.type == DeviceType::cuda) options.offload = offload;
  return options;
}

/// Has the stream write a round's gradients into round 0's memory, and hands those over.
std::vector<Tensor> backward(Trial& trial, int round, bool offloads, cudaStream_t stream) {
  trial.copy_gradients(0, round, stream);
  std::vector<Tensor> on_host;
  if (!offloads || !trial.on_gpu()) {
    trial.feed(0);
    return on_host;
  }
  for (std::size_t i = 0; i < trial.weights.size(); ++i) {
    const Tensor lent{trial.gradients[0][i].view(), std::make_shared<int>()};
    trial.optimizer->set_gradient(i,
                                  on_host.emplace_back(trial.optimizer->offload_gradient(i, lent)));
  }
  return on_host;
}

TEST_P(Offloaded, EveryCombinationHasThePlainStepsBitsWithClippingAndAcrossAnOverflow) {
  // The first takes more buffers than any pool or window has.
  const std::vector<Spec> specs{{float64, float64, 270000},
                                {bfloat16, bfloat16, 4200, 0, {1, 3}, {0, 2}},
                                {float16, float32, 301},
                                {bfloat16, bfloat16, 70001, 1, {}, {}, {Moments::eight_bit, false}},
                                {float32, float32, 0}};
  const auto scenario = [&](const Target& target, const Offload& offload) {
    Trial trial(target, specs, 4, options_for(target, offload));
    trial.gradients[2][2].strided({1}, {1}, 7).fill(std::numeric_limits<double>::infinity());
    trial.optimizer->set_stream(stream.get());
    Values seen;
    for (const int round : {1, 2, 3}) {
      const auto held = backward(trial, round, offload.gradients, stream.get());
      if (round == 3) trial.optimizer->clear_gradient(1);  // Its average still moves.
      trial.step();
      const Report report = trial.optimizer->report().value();
      EXPECT_EQ(report.skipped, round == 2);
      EXPECT_TRUE(report.skipped || report.clip_coef < 0.01);
      seen.push_back(report.skipped ? 1.0 * report.non_finite.at(0).infs : report.grad_norm);
    }
    return joined(seen, trial.outcome());
  };
  static const Values expected = scenario(cpu_target(), {});
  for (const Offload& offload : all_offloads()) {
    EXPECT_TRUE(same(scenario(gpu, offload), expected))
        << offload.gradients << offload.overlap << offload.path;
  }
}

TEST_P(Offloaded, MicroBatchesAddUpOnTheHostInFloat32) {
  Trial trial(gpu, {{bfloat16, bfloat16, 5000}}, 3, options_for(gpu, {.gradients = true}));
  Values expected(5000);
  std::optional<Tensor> sum;
  for (const auto& round : trial.gradients) {
    const Values term = round[0].download();
    for (std::size_t i = 0; i < term.size(); ++i)
      expected[i] = static_cast<float>(expected[i]) + static_cast<float>(term[i]);
    sum = trial.optimizer->offload_gradient(0, {round[0].view(), nullptr}, sum);
    EXPECT_EQ(sum->dtype, &round == trial.gradients.data() ? bfloat16 : float32);
  }
  trial.optimizer->wait_for_gradients();
  EXPECT_TRUE(same(trial.read(sum.value()), expected));
}

TEST_P(Offloaded, AWeightIsNotReadOrWrittenBeforeTheStreamIsDoneWithIt) {
  for (const std::string_view call : {"master", "step", "refresh_masters"}) {
    EXPECT_TRUE(as_on_cpu(gpu, [&](const Target& target) {
      Trial trial(target, {{float16, float16, 300}}, 2, options_for(target, {.gradients = true}));
      trial.optimizer->set_stream(stream.get());
      const auto held = backward(trial, 1, true, stream.get());
      trial.step();
      std::ignore = trial.optimizer->begin_backward_on_device();
      // The stream edits the weight after the gradient has left.
      const auto weights = std::exchange(trial.gradients[0], trial.weights);
      trial.copy_gradients(0, 1, stream.get());
      if (call == "master") return trial.read(trial.optimizer->master(0));
      call == "step" ? trial.optimizer->step() : trial.optimizer->refresh_masters();
      return trial.outcome();
    }));
  }
}

TEST_P(Either, SleepMovesTheStateOffTheGpuAndAStepWakesIt) {
  for (const std::string& path : {std::string(), testing::TempDir()}) {
    EXPECT_TRUE(as_on_cpu(gpu, [&](const Target& target) {
      Trial trial(target, small_model(), 2,
                  {.max_grad_norm = 1, .loss_scale = 4.0, .ema = Ema{0.5}});
      trial.step(0);
      if (trial.on_gpu()) trial.optimizer->sleep(path);
      EXPECT_EQ(trial.optimizer->state(0)->moments[0].device, Device{});
      const Values asleep = joined(trial.outcome(), trial.read(trial.optimizer->master(0)));
      trial.step(1);
      EXPECT_FALSE(trial.optimizer->is_asleep());
      return joined(asleep, trial.outcome());
    }));
  }
}

#ifdef HALFSTEP_TESTS_EMULATE_CUDA
using emulator::Activity;

TEST(OffloadOrder, TheFirstDownloadPrecedesBackwardsEndAndTheFirstForwardTheLastUpdate) {
  const Target gpu = cuda_target(true);
  const Stream stream = make_stream();
  // A block fills a buffer. Forward takes them from the last to the first.
  constexpr std::size_t kBlocks = 6;
  Trial trial(gpu, std::vector<Spec>(kBlocks, {float64, float64, kWindow / 64}), 1,
              options_for(gpu, {.gradients = true, .overlap = true, .window_bytes = kWindow}));
  Optimizer& optimizer = *trial.optimizer;
  optimizer.set_stream(stream.get());
  const Buffer activations(gpu, float64, {1});
  const auto compute = [&] { must(cudaMemsetAsync(activations.view().data, 0, 8, stream.get())); };
  std::vector<Tensor> held(kBlocks);
  std::atomic<int> downloads = 0;
  std::atomic<int> uploads = 0;
  std::atomic<bool> is_forward_queued = false;

  const auto iterate = [&](bool is_watched) {
    for (std::size_t block = 0; block < kBlocks; ++block) {
      if (is_watched && block + 1 == kBlocks) {
        EXPECT_TRUE(emulator::hold_until([&] { return downloads > 0; }));
      }
      compute();
      held[block] = {};
      held[block] = optimizer.offload_gradient(
          block, {trial.gradients[0][block].view(), std::make_shared<int>()});
      optimizer.set_gradient(block, held[block]);
    }
    trial.step();
    for (std::size_t block = kBlocks; block-- > 0;) {
      optimizer.wait(block);
      compute();
      if (is_watched && !is_forward_queued) {
        EXPECT_LT(uploads, static_cast<int>(kBlocks));
      }
      is_forward_queued = is_watched;
    }
    optimizer.wait();
  };
  iterate(false);
  // The CPU is slow: it stops half-way through the model until the first block's forward is queued.
  emulator::observe([&](const emulator::Request& request) {
    if (request.activity == Activity::download) ++downloads;
    if (request.activity == Activity::upload && ++uploads == 4) {
      EXPECT_TRUE(emulator::hold_until([&] { return is_forward_queued.load(); }));
    }
  });
  iterate(true);
  emulator::observe({});
  EXPECT_EQ(uploads, static_cast<int>(kBlocks));
}

TEST(OffloadOrder, WaitReturnsOnlyOnceItsWeightHasLanded) {
  const Target gpu = cuda_target(true);
  Trial plain(cpu_target(), small_model(), 1);
  Trial trial(gpu, small_model(), 1,
              {.max_grad_norm = 1, .loss_scale = 4.0, .offload = Offload{.overlap = true}});
  plain.step(0);
  emulator::observe([](const emulator::Request& request) {
    if (request.activity != Activity::upload) return;
    const auto end = std::chrono::steady_clock::now() + std::chrono::milliseconds(20);
    emulator::hold_until([&] { return std::chrono::steady_clock::now() > end; });
  });
  trial.step(0);
  trial.optimizer->wait(0);
  EXPECT_TRUE(same(trial.weights[0].download(), plain.weights[0].download()));
  trial.optimizer->wait();
  emulator::observe({});
}

TEST(OffloadOrder, AnErrorInTheBackgroundReachesTheCallerAndStopsTraining) {
  Trial trial(cuda_target(true), small_model(), 1,
              {.loss_scale = 4.0, .offload = Offload{.overlap = true}});
  std::atomic<bool> may_go_on = false;
  std::atomic<bool> is_held = false;
  emulator::observe([&](const emulator::Request& request) {
    if (request.activity != Activity::upload) return;
    is_held = true;
    emulator::hold_until([&] { return may_go_on.load(); });
  });
  trial.step(0);
  ASSERT_TRUE(emulator::hold_until([&] { return is_held.load(); }));
  emulator::fail_call(4);
  may_go_on = true;
  EXPECT_TRUE(contains(error_from<Error>([&] { trial.optimizer->wait(); }),
                       {"failed half-way", "CUDA failed"}));
  emulator::observe({});
  EXPECT_THROW(trial.step(0), StepError);
  trial.optimizer->mark_restored();
  trial.step(0);
  EXPECT_EQ(trial.optimizer->report()->step, 2);
}
#endif

}  // namespace
}  // namespace halfstep::test
