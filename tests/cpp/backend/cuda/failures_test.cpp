// A GPU that fails, or computes wrongly, is never trained on in silence.
#include <cstdio>
#include <cstdlib>
#include <set>

#include "backend/cuda/difference.h"
#include "backend/cuda/runtime.h"
#include "trial.h"

namespace halfstep::test {
namespace {

using enum DType;

/// Goes through all that an optimizer does on a GPU.
void exercise(Trial& trial, Tensor& master) {
  Options options{.max_grad_norm = 1};
  trial.target.tweak(options);
  trial.optimizer.emplace(trial.groups, options);
  trial.step(0);
  trial.optimizer->set_run_state(trial.optimizer->run_state());
  master = trial.optimizer->master(0);
  trial.optimizer->refresh_masters();
  std::ignore = trial.optimizer->report();
}

TEST(Failures, EveryCallThatFailsGivesAnErrorThatNamesIt) {
  // Giving something back has no way to report an error, and must then do no harm.
  const std::set<std::string> may_be_silent{"cudaSetDevice", "cudaThreadExchangeStreamCaptureMode"};
  emulator::set_order(emulator::Order::eager);
  for (const bool offload : {false, true}) {
    std::set<std::string> reported;
    for (std::int64_t n = 1;; ++n) {
      Trial trial(cuda_target(offload), {{float16, float16, 9}}, 1);
      trial.optimizer.reset();
      Tensor master;
      emulator::fail_call(n);
      const std::string message = error_from<Error>([&] { exercise(trial, master); });
      const std::string failed = emulator::failed_call();
      emulator::fail_call(0);
      cudaStreamCaptureMode mode = cudaStreamCaptureModeGlobal;
      must(cudaThreadExchangeStreamCaptureMode(&mode));
      ASSERT_EQ(cudaGetLastError(), cudaSuccess) << failed << " was left for the caller to find.";
      if (failed.empty()) {
        ASSERT_EQ(message, "");
        break;
      }
      if (message.empty()) {
        ASSERT_TRUE(may_be_silent.contains(failed)) << "call " << n << ": " << failed;
        ASSERT_EQ(trial.optimizer->report()->step, 1);
      } else if (failed != "cudaGetDeviceCount") {
        ASSERT_TRUE(contains(message, {failed == "launch" ? "cudaLaunchKernelEx" : failed}));
        reported.insert(failed);
      }
    }
    EXPECT_GE(reported.size(), 15U);
  }
  emulator::set_order(emulator::Order::late);
}

void train_on_a_broken_device() {
  emulator::corrupt_shuffles(true);
  for (const bool offload : {false, true}) {
    const auto attempt = [&] { Trial(cuda_target(offload), small_model(), 1); };
    std::fprintf(stderr, "[%s]", error_from<Error>(attempt).c_str());
  }
  std::_Exit(0);
}

// In a process of its own, since a device that has passed is not tested again.
TEST(FailuresDeathTest, TheSelfTestRefusesADeviceThatComputesWronglyEveryTime) {
  EXPECT_EXIT(
      train_on_a_broken_device(), testing::ExitedWithCode(0),
      "self-test failed on cuda:0: in a first step, the GPU's norm is .*, and element [0-9]+ of "
      "the [a-z ]+ of tensor [0-9]+ .[a-z0-9]+ weights.*self-test failed on cuda:0");
}

TEST(Failures, AMismatchInTheSelfTestNamesItsArrayAndElement) {
  const std::vector<cuda::NamedArray> arrays{{"the weights", 0, 2, 5}, {"the moment", 16, 4, 4}};
  const std::vector<char> cpu(32);
  std::vector<char> gpu(32);
  EXPECT_EQ(cuda::first_difference(arrays, gpu, cpu), "");
  gpu[10] = 1;
  EXPECT_EQ(cuda::first_difference(arrays, gpu, cpu), "the GPU wrote between the tensors");
  gpu[25] = gpu[31] = 0x3F;
  EXPECT_EQ(cuda::first_difference(arrays, gpu, cpu),
            "element 2 of the moment has the bits 0x00003f00 on the GPU and 0x00000000 on the CPU "
            "(2 of 4 elements differ)");
}

TEST(Failures, ACardThatTheBuildLacksIsNamedWithTheRemedy) {
  const auto launch = [] { cuda::check(cudaErrorNoKernelImageForDevice, "cudaLaunchKernelEx()"); };
  EXPECT_TRUE(contains(error_from<Error>(launch), {"cuda:0, of compute capability 8.6", "emulated",
                                                   "CUDAARCHS=86 pip install"}));
}

}  // namespace
}  // namespace halfstep::test
