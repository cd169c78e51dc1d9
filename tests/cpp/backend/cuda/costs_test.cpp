// What a step asks of CUDA, by the emulator's counts.
#include "offload/pinned_pool.h"
#include "trial.h"

namespace halfstep::test {
namespace {

using enum DType;
using emulator::Activity;
using emulator::counters;

TEST(Costs, AStepIsThreeLaunchesHoweverManyTensorsAndOneMoreForEachRarity) {
  struct Case {
    double norm_type;
    DType dtype;
    Layout layout;
    int launches;
    bool mixed = false;  // The first tensor is a plain one, beside the others.
  };
  for (const Case& c : {Case{2, bfloat16, {}, 3}, Case{kInf, float32, {1}, 3},
                        Case{3, float16, {}, 4}, Case{2, float64, {}, 3},
                        Case{2, float64, {}, 4, true}, Case{3, bfloat16, {0, 2}, 5, true}}) {
    std::vector<std::int64_t> calls;
    for (const std::size_t tensors : {2, 60}) {
      std::vector<Spec> specs(tensors, {c.dtype, c.dtype, 50, 0, {}, c.layout});
      if (c.mixed) specs[0] = {bfloat16, bfloat16, 50};
      for (std::size_t i = 0; i < tensors; ++i) specs[i].group = i % 7;
      Trial trial(cuda_target(false), specs, 1, {.max_grad_norm = 1, .norm_type = c.norm_type});
      for (int t = 0; t < 3; ++t) trial.step(0);
      const auto before = counters();
      trial.step(0);
      EXPECT_EQ(counters().launches - before.launches, c.launches) << to_string(c.dtype) << tensors;
      calls.push_back(counters().calls - before.calls);
    }
    EXPECT_EQ(calls[0], calls[1]);
  }
}

TEST(Costs, ASteadyStepWaitsNeitherForItselfNorForTheStepBefore) {
  Trial trial(cuda_target(false), small_model(), 8, {.max_grad_norm = 1});
  trial.step(0);
  trial.step(1);
  auto before = counters();
  trial.step(2);
  for (int round = 3; round < 8; ++round) {
    const auto start = counters();
    trial.optimizer->set_lr(0.1 * round);
    trial.step(round);
    EXPECT_LE(counters().newest_awaited, before.queued) << round;
    before = start;
  }
}

TEST(Costs, ASteadyStepAllocatesNothingAndCopiesNoPageableMemory) {
  for (const bool offload : {false, true}) {
    Trial trial(cuda_target(offload), small_model(), 8, {.max_grad_norm = 1});
    for (int round = 0; round < 3; ++round) trial.step(round);
    const auto before = counters();
    for (int round = 3; round < 8; ++round) trial.step(round);
    EXPECT_EQ(counters().allocations, before.allocations) << offload;
    EXPECT_EQ(counters().pageable_copies, before.pageable_copies) << offload;
  }
}

TEST(Costs, OnlyReadingTheReportWaitsForTheStep) {
  Trial trial(cuda_target(false), small_model(), 1);
  trial.step(0);
  std::ignore = trial.optimizer->report();
  const auto before = counters();
  trial.step(0);
  EXPECT_EQ(counters().host_waits, before.host_waits);
  EXPECT_EQ(counters().kernels_run, before.kernels_run);
  EXPECT_EQ(trial.optimizer->report()->step, 2);
  EXPECT_EQ(counters().kernels_run, before.kernels_run + counters().launches - before.launches);
}

TEST(Costs, WithAnAllocatorStepsNeverCallCudaMalloc) {
  for (const bool offload : {false, true}) {
    std::int64_t served = 0;
    const Allocator allocator = [&](std::size_t bytes, Device) {
      ++served;
      return kDeviceMemory.allocate_zeroed(bytes);
    };
    Trial trial(cuda_target(offload), small_model(), 1, {.allocator = allocator});
    const std::int64_t own = counters().device_allocations - served;
    trial.step(0);
    std::ignore = trial.optimizer->master(0);
    EXPECT_EQ(counters().device_allocations - served, own) << offload;
  }
}

TEST(Costs, AnOptimizerGivesBackAllThatItTook) {
  for (const bool offload : {false, true}) {
    const auto before = counters();
    {
      Trial trial(cuda_target(offload), small_model(), 1);
      for (int t = 0; t < 4; ++t) trial.step(0);
    }
    EXPECT_EQ(counters().live, before.live) << offload;
  }
}

TEST(Costs, EachBatchOfALargeOffloadComesDownWhileTheOneBeforeIsUpdated) {
  const Target gpu = cuda_target(true);
  const Sizes shape{4 * static_cast<std::int64_t>(offload::PinnedPool::kMostBufferBytes / 16)};
  const Param p{"p", Buffer(gpu, float64, shape), Buffer(gpu, float64, shape)};
  Optimizer optimizer({{.parameters = {p}}}, {.offload = Offload{}});
  optimizer.step();

  std::string trace;
  std::vector<const void*> streams;
  emulator::observe([&](const emulator::Request& request) {
    const char letter = request.host_wait                        ? 'w'
                        : request.activity == Activity::download ? 'd'
                        : request.activity == Activity::upload   ? 'u'
                                                                 : '\0';
    if (letter == '\0') return;
    trace += letter;
    streams.push_back(request.stream);
  });
  optimizer.step();
  emulator::observe({});
  // The input and the decision, and then four batches, each a weight's piece and a gradient's.
  ASSERT_EQ(trace, std::string("udw") + "dd" + "ddwu" + "ddwu" + "wddwu" + "wwu" + "ww");
  EXPECT_NE(streams[5], streams[8]) << "Downloads and uploads cannot overlap on one stream.";
}

}  // namespace
}  // namespace halfstep::test
