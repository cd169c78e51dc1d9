// Whether the first gradients bear out what the placements say of replicas and experts.
#include <algorithm>
#include <cmath>
#include <map>

#include "comm/collectives.h"
#include "step/team.h"

namespace halfstep {
namespace {

// Replicas' gradients may differ by rounding, and one that is nothing but rounding by any factor.
constexpr double kRelativeSlack = 1e-2;
constexpr double kSlackOfTotal = 1e-4;

void vet(const Directory& directory, const Listing& listing, const std::vector<double>& norms,
         double slack) {
  const auto by_norm = [&](std::size_t holder) { return norms[holder]; };
  for (const Replicas& replicas : listing.parts) {
    const auto [low, high] = std::ranges::minmax(replicas, {}, by_norm);
    require<StepError>(
        norms[high] - norms[low] <= kRelativeSlack * norms[high] + slack, "Ranks ",
        directory.holders[low].rank, " and ", directory.holders[high].rank, " hold '", listing.name,
        "' as replicas, but its gradient has the norms ", norms[low], " and ", norms[high],
        " there. If it is one tensor, sum or average its gradient before the step.", kHowToName);
  }
}

/// What a rank tells all others of its gradients, once.
struct Summary {
  double total;
  u64 guessed_experts;  // A hash of their norms; 0 if all are zero.
};

// One tensor can match by chance, such as the biases of experts whose outputs are added.
void vet_experts(const std::vector<Summary>& summaries) {
  std::map<u64, int> seen;
  for (int rank = 0; rank < std::ssize(summaries); ++rank) {
    if (summaries[rank].guessed_experts == 0) continue;
    const auto [twin, fresh] = seen.emplace(summaries[rank].guessed_experts, rank);
    require<StepError>(fresh, "Ranks ", twin->second, " and ", rank, " were taken to hold ",
                       "different experts, but their gradients are the same. Give the experts' ",
                       "group a data_group: the ranks that hold the same experts.");
  }
}

}  // namespace

void Team::vet_replicas(const Parameters& parameters, Workbench& bench, int threads, double factor,
                        bool failed) {
  if (vetted_ || alone()) return;
  std::vector<double> norms;
  double total = failed ? math::kInfinity : 0;
  if (!failed) {
    for (const math::Totals& totals : bench.measure_each(parameters, 2, threads)) {
      total = std::hypot(total, norms.emplace_back(math::norm_of({totals, 0}, 2) * factor));
    }
  }
  std::string experts;
  for (const std::size_t i : guessed_) {
    if (!failed && norms[i] != 0) experts += cat(parameters.at(i).name, norms[i]);
  }
  const auto summaries =
      gather_values(*group_, Summary{total, experts.empty() ? 0 : hash_of(experts)});
  double largest = 0;
  for (const Summary& summary : summaries) {
    if (!std::isfinite(summary.total)) return;
    largest = std::max(largest, summary.total);
  }
  if (largest == 0) return;
  vet_experts(summaries);
  for (std::size_t c = 0; shards_ && c < shards_->sharing().circles.size(); ++c) {
    const auto& members = shards_->sharing().circles[c].parameters;
    std::vector<double> joined(members.size());
    std::ranges::transform(members, joined.begin(), [&](std::size_t i) { return norms[i]; });
    shards_->join_norms(c, joined, 2);
    for (std::size_t i = 0; i < members.size(); ++i) norms[members[i]] = joined[i];
  }

  const Directory& directory = layout_.value().directory();
  const auto arrived = layout_->to_directory(*group_, norms);
  const auto vet_all = [&] {
    for (const Listing& listing : directory.listings) {
      vet(directory, listing, arrived, kSlackOfTotal * largest);
    }
  };
  together(*group_, vet_all, false);
  vetted_ = true;
}

}  // namespace halfstep
