// The step keeps to the caller's stream, device and allocator, however late its work runs.
#include <cstring>

#include "trial.h"

namespace halfstep::test {
namespace {

using enum DType;

/// A contiguous tensor as later work on `stream` finds it.
Values seen_from(cudaStream_t stream, const TensorView& tensor) {
  Bytes bytes(tensor.bytes());
  must(cudaMemcpyAsync(bytes.data(), tensor.data, bytes.size(), cudaMemcpyDefault, stream));
  must(cudaStreamSynchronize(stream));
  return decode(tensor.dtype, bytes);
}

TEST_P(Either, AStepComesBetweenTheCallersEarlierAndLaterWork) {
  EXPECT_TRUE(as_on_cpu(gpu, [&](const Target& target) {
    Trial trial(target, small_model(), 7);
    trial.optimizer->set_stream(stream.get());
    for (int round = 1; round < 6; ++round) {
      trial.copy_gradients(0, round, stream.get());
      trial.step(0);
      trial.copy_gradients(0, 6, stream.get());
    }
    const Values weights = seen_from(stream.get(), trial.weights[0].view());
    return joined(weights, trial.outcome());
  }));
}

TEST_P(Either, GradientsAndLearningRatesMayChangeWhileEarlierStepsAreQueued) {
  EXPECT_TRUE(as_on_cpu(gpu, [&](const Target& target) {
    Trial trial(target, small_model(), 8);
    for (int round = 0; round < 8; ++round) {
      trial.optimizer->set_lr(0.01 * (round + 1));
      trial.feed(round);
      if (round % 3 == 1) trial.optimizer->clear_gradient(round % 4);
      trial.step();
    }
    return trial.outcome();
  }));
}

TEST_P(Either, StepsOnChangingStreamsKeepTheirOrder) {
  EXPECT_TRUE(as_on_cpu(gpu, [&](const Target& target) {
    Trial trial(target, small_model(), 6);
    Stream current;
    for (int round = 0; round < 6; ++round) {
      current = round == 3 ? nullptr : make_stream();  // Which destroys the one before.
      trial.optimizer->set_stream(current.get());
      trial.step(round);
    }
    const Values weights = seen_from(current.get(), trial.weights[0].view());
    return joined(weights, trial.outcome());
  }));
}

TEST_P(Gpu, AnExternalUpdateIsFinishedBeforeWorkOnTheNextStream) {
  EXPECT_TRUE(as_on_cpu(gpu, [&](const Target& target) {
    Trial trial(target, small_model(), 1, {.rule = "external"});
    trial.optimizer->set_stream(stream.get());
    trial.step(0);
    descend(target, *trial.optimizer);
    trial.optimizer->finish_step();
    const Stream next = make_stream();
    trial.optimizer->set_stream(next.get());
    const Tensor master = trial.optimizer->master(0);
    return seen_from(next.get(), master);
  }));
}

TEST_P(Gpu, StateStaysIfThereIsNoMemoryToMakeItAnew) {
  bool full = false;
  const auto allocator = [&](std::size_t bytes, Device) {
    return full ? nullptr : kDeviceMemory.allocate_zeroed(bytes);
  };
  Trial trial(gpu, {{bfloat16, bfloat16, 9}}, 1, {.allocator = allocator});
  trial.step(0);
  const Values before = trial.outcome();
  full = true;
  EXPECT_THROW(trial.optimizer->make_state(std::vector<std::size_t>{0}), Error);
  EXPECT_TRUE(same(trial.outcome(), before));
}

TEST_P(Either, TheScaleOnTheDeviceIsThatOfTheNextStepOnAnyStream) {
  const auto scale =
      std::make_shared<DynamicLossScale>(LossScaleSettings{.init_scale = 2, .growth_interval = 1});
  Trial trial(gpu, small_model(), 1, {.loss_scale = scale});
  trial.step(0);
  trial.step(0);
  trial.optimizer->set_stream(stream.get());
  EXPECT_EQ(seen_from(stream.get(), trial.optimizer->begin_backward_on_device().value()),
            Values{8});
}

TEST_P(Either, TablesAndStateMayBeReplacedWhileStepsAreQueued) {
  EXPECT_TRUE(as_on_cpu(gpu, [&](const Target& target) {
    Trial trial(target, small_model(), 4);
    const Buffer broadcast = trial.gradients[1][0].strided({4200}, {0});
    trial.step(0);
    trial.optimizer->set_gradient(0, broadcast.view());
    trial.step();
    trial.optimizer->make_state(std::vector<std::size_t>{2});
    trial.step(2);
    trial.optimizer->regroup(trial.groups, std::vector<std::optional<std::size_t>>{0, 1});
    trial.step(3);
    return trial.outcome();
  }));
}

TEST_P(Either, StepsThatAreQueuedWhenTheOptimizerGoesStillHappen) {
  EXPECT_TRUE(as_on_cpu(gpu, [&](const Target& target) {
    Trial trial(target, small_model(), 2);
    trial.optimizer->set_stream(stream.get());
    trial.step(0);
    trial.step(1);
    trial.optimizer.reset();
    return trial.weights[0].download();
  }));
}

TEST_P(Either, AMasterIsCopiedAsItWasWhenAskedFor) {
  EXPECT_TRUE(as_on_cpu(gpu, [&](const Target& target) {
    Trial trial(target, small_model(), 2);
    trial.step(0);
    const Tensor copy = trial.optimizer->master(0);
    trial.optimizer->refresh_masters();
    const Values refreshed = trial.read(*trial.optimizer->state(2)->master);
    trial.step(1);
    return joined(joined(trial.read(copy), refreshed), trial.outcome());
  }));
}

TEST_P(Either, EndlessNansRaiseOnTheSameCallWhetherOrNotReportsAreRead) {
  for (const bool read_reports : {false, true}) {
    Trial trial(gpu, small_model(), 1, {.loss_scale = 1.0, .max_skipped_steps = 3});
    trial.gradients[0][1].fill(kNan);
    int calls = 1;
    for (; calls < 10 && error_from<NonFiniteError>([&] { trial.step(0); }).empty(); ++calls) {
      if (read_reports) {
        EXPECT_TRUE(trial.optimizer->report()->skipped);
      }
    }
    EXPECT_EQ(calls, 3 + gpu.lag) << read_reports;
  }
}

TEST_P(Either, AnotherDeviceIsSteppedAndTheCurrentOneStaysCurrent) {
  if (cuda_devices() < 2) GTEST_SKIP() << "This needs two GPUs.";
  const auto select = [](int device) { must(cudaSetDevice(device)); };
  const auto current = [] {
    int device = -1;
    must(cudaGetDevice(&device));
    return device;
  };
  select(1);
  EXPECT_TRUE(as_on_cpu(cuda_target(GetParam().offload, 1), [&](const Target& target) {
    Trial trial(target, small_model(), 4);
    select(0);
    Options options{.max_grad_norm = 1};
    if (target.tweak) target.tweak(options);
    trial.optimizer.emplace(trial.groups, options);
    for (int round = 0; round < 4; ++round) trial.step(round);
    const Tensor master = trial.optimizer->master(0);
    trial.optimizer->refresh_masters();
    EXPECT_EQ(trial.optimizer->run_state().steps, 4);
    EXPECT_EQ(current(), 0);
    select(1);
    const Values weights = trial.read(master);
    return joined(weights, trial.outcome());
  }));
  select(0);
}

TEST_P(Either, DeviceMemoryComesFromTheCallersAllocatorAndGoesBackToIt) {
  std::vector<std::weak_ptr<void>> given;
  std::size_t total = 0;
  const Allocator allocator = [&](std::size_t bytes, Device device) {
    EXPECT_EQ(device, gpu.device);
    auto memory = kDeviceMemory.allocate_zeroed(bytes);
    must(cudaMemsetAsync(memory.get(), 0xFF, bytes));
    given.push_back(memory);
    total += bytes;
    return memory;
  };
  EXPECT_TRUE(as_on_cpu(gpu, [&](const Target& target) {
    Trial trial(target, small_model(), 1, {.allocator = allocator});
    trial.step(0);
    const MemoryUse use = trial.optimizer->memory();
    if (trial.on_gpu()) {
      EXPECT_GT(total, GetParam().offload ? 0 : use.moments + use.masters);
    }
    return trial.outcome();
  }));
  for (const auto& memory : given) EXPECT_TRUE(memory.expired());
}

TEST_P(Either, AnAllocatorThatGivesNothingIsAnErrorThatChangesNoWeight) {
  Trial trial(gpu, small_model(), 1, {.allocator = [](std::size_t, Device) { return nullptr; }});
  const Values before = trial.weights[0].download();
  EXPECT_TRUE(contains(error_from<Error>([&] { trial.step(0); }), {"allocator"}));
  EXPECT_TRUE(same(trial.weights[0].download(), before));
}

}  // namespace
}  // namespace halfstep::test
