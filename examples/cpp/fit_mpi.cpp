// Trains the classifier of fit.cpp on several processes, each with its own data and its own
// shard of the optimizer's state (ZeRO stage 2):
//   mpirun -n 2 fit_mpi
#include <halfstep/halfstep.h>
#include <halfstep/mpi.h>
#include <halfstep/replicas.h>

#include <cstdio>
#include <cstdlib>
#include <exception>
#include <map>
#include <memory>
#include <random>
#include <stdexcept>
#include <string>
#include <vector>

#include "spirals.h"

namespace {

constexpr int kSteps = 500;
constexpr int kBatch = 24;  // On each rank.
constexpr double kPeakLr = 0.05;

bool replicas_agree(halfstep::Communicator& world, const halfstep::Optimizer& optimizer) {
  std::vector<halfstep::Held> held;
  for (std::size_t i = 0; i < optimizer.size(); ++i) {
    const halfstep::Parameter& parameter = optimizer.parameter(i);
    held.push_back({{.name = parameter.name}, {{"weight", parameter.weight}}});
  }
  const std::vector<halfstep::Mismatch> mismatches = halfstep::check_replicas(world, held);
  if (world.rank() == 0) {
    for (const auto& [name, label, ranks] : mismatches) {
      std::printf("The %s of %s differs on rank %d.\n", label.c_str(), name.c_str(), ranks.front());
    }
    if (mismatches.empty()) std::printf("All %d ranks hold the same weights.\n", world.size());
  }
  return mismatches.empty();
}

bool train() {
  const std::shared_ptr<halfstep::Communicator> world = halfstep::mpi_communicator(MPI_COMM_WORLD);
  std::mt19937 same_everywhere(1);
  std::mt19937 data(100 + world->rank());
  spirals::Model model(same_everywhere);

  halfstep::Optimizer optimizer(
      {{.name = "matrices", .parameters = model.matrices()},
       {.name = "biases", .hyperparameters = {.weight_decay = 0}, .parameters = model.biases()}},
      {.max_grad_norm = 1.0});
  // Every rank holds the whole model, so no placements are needed.
  optimizer.distribute({.group = world, .zero = {.stage = 2}});

  std::map<std::string, std::size_t> numbers;
  for (std::size_t i = 0; i < optimizer.size(); ++i) numbers[optimizer.parameter(i).name] = i;
  // Gradients leave bucket by bucket, while backward goes on.
  const auto send = [&](const halfstep::Parameter& finished) {
    optimizer.gradient_ready(numbers.at(finished.name), finished.gradient.value());
  };

  for (int step = 1; step <= kSteps; ++step) {
    optimizer.set_lr(kPeakLr * (kSteps + 1 - step) / kSteps);
    const double loss =
        model.backward(spirals::sample(data, kBatch), optimizer.begin_backward(), send);
    optimizer.end_backward();
    // Updates this rank's shard and gathers the others'. An overflow on one rank makes all skip.
    optimizer.step();

    if (step % 100 == 0 && world->rank() == 0) {
      std::printf("step %3d  loss %.4f  gradient norm %.3f\n", step, loss,
                  optimizer.report().value().grad_norm);
    }
  }

  const double accuracy = model.accuracy(spirals::sample(same_everywhere, 900));
  if (world->rank() == 0) {
    std::printf("%.1f %% of new points are classified right.\n", 100 * accuracy);
  }
  return replicas_agree(*world, optimizer) && accuracy > 0.97;
}

}  // namespace

int main(int argc, char** argv) {
  // The step runs threads, though only this one calls MPI.
  int threading = MPI_THREAD_SINGLE;
  MPI_Init_thread(&argc, &argv, MPI_THREAD_FUNNELED, &threading);
  bool trained = false;
  try {
    if (threading < MPI_THREAD_FUNNELED) throw std::runtime_error("This MPI allows no threads.");
    trained = train();
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());
    MPI_Abort(MPI_COMM_WORLD, EXIT_FAILURE);
  }
  MPI_Finalize();
  return trained ? EXIT_SUCCESS : EXIT_FAILURE;
}
