// What `distribute` costs each rank of a simulated cluster.
#pragma once

#include <halfstep/optimizer.h>

#include <string>

#include "support/thread_ranks.h"

namespace halfstep::test {

/// What tensor and pipeline parallelism leave of the ranks is data parallel.
struct Cluster {
  int ranks;
  int tensor = 1;
  int pipeline = 1;
  int tensors_per_rank = 1000;
};

struct SetupCost {
  double bytes = 0;        ///< Sent and received.
  double cpu_seconds = 0;  ///< Without the simulated network's.
};

struct SetupCosts {
  SetupCost mean, most;
  std::int64_t calls = 0;
};

/// A third of the tensors are split by rows, a third by columns, and a third not at all. Each has
/// four local elements, since set-up never looks at elements.
inline Placement transformer_placement(const Cluster& cluster, int rank, int tensor) {
  const int stage = rank / cluster.tensor % cluster.pipeline;
  const int layer = (stage * cluster.tensors_per_rank + tensor) / 10;
  Placement placement{.name = "model.layers." + std::to_string(layer) + ".linear" +
                              std::to_string(tensor % 10) + ".weight"};
  const int dimension = tensor % 3;
  if (dimension == 2 || cluster.tensor == 1) return placement;
  const int first = 2 * (rank % cluster.tensor);
  placement.global_shape = {{2, 2}};
  (*placement.global_shape)[dimension] *= cluster.tensor;
  placement.indices = {{{0, 2}}, {{0, 2}}};
  placement.indices[dimension] = {{first, first + 2}};
  return placement;
}

inline SetupCosts simulate_setup(const Cluster& cluster) {
  const std::vector<Rank> ranks = thread_ranks(cluster.ranks, Seconds(900));
  std::vector<SetupCost> costs(cluster.ranks);
  run_ranks(ranks, [&](const Rank& rank) {
    std::vector<float> weights(4 * cluster.tensors_per_rank);
    std::vector<Group> groups(1);
    std::vector<Placement> placements;
    groups[0].parameters.reserve(cluster.tensors_per_rank);
    placements.reserve(cluster.tensors_per_rank);
    for (int t = 0; t < cluster.tensors_per_rank; ++t) {
      placements.push_back(transformer_placement(cluster, rank->rank(), t));
      groups[0].parameters.push_back(
          {placements.back().name, {&weights[4 * t], DType::float32, {2, 2}}});
    }
    Optimizer optimizer(std::move(groups));
    const double start = thread_cpu_seconds();
    optimizer.distribute({.group = rank}, std::move(placements));
    costs[rank->rank()] = {static_cast<double>(rank->traffic.sent + rank->traffic.received),
                           thread_cpu_seconds() - start - rank->traffic.cpu_seconds};
  });

  SetupCosts all{.mean = {}, .most = {}, .calls = ranks[0]->traffic.calls};
  for (const SetupCost& cost : costs) {
    all.mean.bytes += cost.bytes / cluster.ranks;
    all.mean.cpu_seconds += cost.cpu_seconds / cluster.ranks;
    all.most.bytes = std::max(all.most.bytes, cost.bytes);
    all.most.cpu_seconds = std::max(all.most.cpu_seconds, cost.cpu_seconds);
  }
  return all;
}

}  // namespace halfstep::test
