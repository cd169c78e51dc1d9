// Trains a float16 classifier with halfstep: loss scale, clipping, a schedule and two groups.
#include <halfstep/halfstep.h>

#include <cstdio>
#include <cstdlib>
#include <exception>
#include <memory>
#include <random>
#include <string>

#include "spirals.h"

namespace {

constexpr int kSteps = 500;
constexpr int kBatch = 48;
constexpr double kPeakLr = 0.05;

/// Returns the accuracy on points that the model has not seen.
double train() {
  std::mt19937 random(1);
  spirals::Model model(random);

  // float16 weights get a dynamic scale unasked. This one starts too high, to show it settle.
  const auto scale = std::make_shared<halfstep::DynamicLossScale>(
      halfstep::LossScaleSettings{.init_scale = 0x1P20});

  // The optimizer keeps views of the model's weights and gradients, so the model must outlive it.
  halfstep::Optimizer optimizer(
      {{.name = "matrices", .parameters = model.matrices()},
       {.name = "biases", .hyperparameters = {.weight_decay = 0}, .parameters = model.biases()}},
      {.max_grad_norm = 1.0,
       .loss_scale = scale,
       .log = [](halfstep::LogLevel, const std::string& line) { std::puts(line.c_str()); }});

  for (int step = 1; step <= kSteps; ++step) {
    optimizer.set_lr(kPeakLr * (kSteps + 1 - step) / kSteps);
    const double loss_scale = optimizer.begin_backward();
    const double loss = model.backward(spirals::sample(random, kBatch), loss_scale);
    optimizer.step();  // Unscales, checks, clips and updates. After an overflow it skips.

    if (step % 100 == 0) {
      const halfstep::Report report = optimizer.report().value();
      std::printf("step %3d  loss %.4f  gradient norm %.3f  loss scale %.0f\n", step, loss,
                  report.grad_norm, report.loss_scale);
    }
  }
  return model.accuracy(spirals::sample(random, 900));
}

}  // namespace

int main() {
  try {
    const double accuracy = train();
    std::printf("%.1f %% of new points are classified right.\n", 100 * accuracy);
    return accuracy > 0.97 ? EXIT_SUCCESS : EXIT_FAILURE;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return EXIT_FAILURE;
  }
}
