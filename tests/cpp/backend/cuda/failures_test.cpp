// A GPU that fails, or computes wrongly, is never trained on in silence.
#include <cstdio>
#include <cstdlib>
#include <set>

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
  EXPECT_EXIT(train_on_a_broken_device(), testing::ExitedWithCode(0),
              "self-test failed on cuda:0.*self-test failed on cuda:0");
}

}  // namespace
}  // namespace halfstep::test
