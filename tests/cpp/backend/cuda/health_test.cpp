// The spike guard and the run log on a GPU: the CPU's decisions and figures, with no wait.
#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <regex>

#include "trial.h"

namespace halfstep::test {
namespace {

class ScratchLog {
 public:
  ScratchLog() { std::filesystem::remove(path); }
  ~ScratchLog() { std::filesystem::remove(path); }

  /// All numbers in the lines of that type.
  [[nodiscard]] Values numbers(const std::string& type) const {
    const std::regex number(R"([:,\[](-?\d[-+.e\d]*))");
    Values found;
    std::ifstream file(path);
    for (std::string line; std::getline(file, line);) {
      if (!line.starts_with(R"({"type":")" + type)) continue;
      for (std::sregex_iterator at(line.begin(), line.end(), number), end; at != end; ++at) {
        found.push_back(std::stod((*at)[1]));
      }
    }
    return found;
  }

  const std::string path = testing::TempDir() + "halfstep-" + std::to_string(getpid()) + ".jsonl";
};

constexpr SpikeGuard kQuickGuard{.window = 8, .armed_after = 4, .patience = 2};

TEST_P(Either, TheGuardDecidesAsOnTheCpu) {
  EXPECT_TRUE(as_on_cpu(gpu, [](const Target& target) {
    Trial trial(target, small_model(), 3, {.loss_scale = 4.0, .skip_spikes = kQuickGuard});
    trial.gradients[2][1].fill(1000);
    for (const int round : {0, 1, 0, 1, 0, 2}) trial.step(round);
    const Report report = trial.optimizer->report().value();
    EXPECT_EQ(report.reason, SkipReason::spike);
    EXPECT_EQ(report.grown.at(0).name, trial.optimizer->parameter(1).name);
    for (const int round : {0, 2, 2, 2}) trial.step(round);
    EXPECT_FALSE(trial.optimizer->report()->skipped);
    return joined(trial.outcome(), trial.optimizer->run_state().recent_norms);
  }));
}

TEST_P(Either, TheLogHasTheFiguresOfTheCpu) {
  const auto figures = [](const Target& target) {
    const ScratchLog log;
    Trial trial(target, small_model(), 2,
                {.loss_scale = 4.0, .log_path = log.path, .log_tensors_every = 2});
    for (int t = 0; t < 4; ++t) {
      trial.step(t % 2);
      trial.optimizer->log({{"weight", trial.weights[1].strided({1}, {1}).view()}});
    }
    trial.optimizer->flush_log();
    return joined(log.numbers("tensors"), log.numbers("values"));
  };
  const Values expected = figures(cpu_target());
  ASSERT_EQ(expected.size(), 3 * (1 + 4 * 6) + 4 * 2);  // Each name has two numbers too.
  EXPECT_TRUE(near(figures(gpu), expected, 0, 2e-6));
}

#ifdef HALFSTEP_TESTS_EMULATE_CUDA
TEST(Costs, TheGuardAndTheLogNeverWaitForThisStepOrTheOneBefore) {
  const ScratchLog log;
  Trial trial(cuda_target(false), small_model(), 2,
              {.loss_scale = 4.0,
               .skip_spikes = kQuickGuard,
               .log_path = log.path,
               .log_tensors_every = 2});
  const auto step = [&](int t) {
    trial.step(t % 2);
    trial.optimizer->log({{"weight", trial.weights[1].strided({1}, {1}).view()}});
  };
  for (int t = 0; t < 2; ++t) step(t);
  auto before = emulator::counters();
  step(2);
  for (int t = 3; t < 10; ++t) {
    const auto start = emulator::counters();
    step(t);
    EXPECT_LE(emulator::counters().newest_awaited, before.queued) << t;
    before = start;
  }
  EXPECT_EQ(log.numbers("values").size(), 8 * 2);
}

TEST(Costs, LoggingATensorAfterAStepWithAnExternalRuleDoesNotWait) {
  const ScratchLog log;
  Trial trial(cuda_target(false), small_model(), 1,
              {.rule = "external", .loss_scale = 4.0, .log_path = log.path});
  trial.step(0);
  trial.optimizer->finish_step();
  const auto before = emulator::counters();
  trial.optimizer->log({{"weight", trial.weights[1].strided({1}, {1}).view()}});
  EXPECT_EQ(emulator::counters().newest_awaited, before.newest_awaited);
  trial.optimizer->flush_log();
  EXPECT_EQ(log.numbers("values").size(), 2);
}
#endif

}  // namespace
}  // namespace halfstep::test
