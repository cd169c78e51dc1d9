#include <algorithm>
#include <cmath>
#include <map>

#include "comm/wire.h"
#include "step/norms.h"

namespace halfstep {
namespace {

// Replicas' gradients may differ by rounding error; one that is all rounding error, by any factor.
constexpr double kRelativeSlack = 1e-2;
constexpr double kSlackOfTotal = 1e-4;

void validate_listing(const Directory& directory, const Listing& listing,
                      const std::vector<double>& norms, double slack) {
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

/// A summary of one rank's gradients, sent to all ranks.
struct Summary {
  double total;
  u64 guessed_experts;  // A hash of the experts' gradient norms; 0 if all are zero.
};

// Compares all expert tensors at once, since a single one, such as a bias, may match legitimately.
void validate_experts(const std::vector<Summary>& summaries) {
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

void ReplicaValidator::validate(const ParallelContext& parallel, const SyncScope& scope,
                                double factor, bool failed) {
  if (done_ || parallel.alone()) return;
  const Parameters& parameters = scope.parameters;
  std::vector<double> norms;
  double total = failed ? math::kInfinity : 0;
  if (!failed) {
    for (const math::Totals& totals : scope.device.measure_each(parameters, 2, scope.threads)) {
      total = std::hypot(total, norms.emplace_back(math::norm_of({totals, 0}, 2) * factor));
    }
  }
  std::string experts;
  for (std::size_t i = 0; i < norms.size(); ++i) {
    if (parallel.placements()[i].instance_guessed && norms[i] != 0)
      experts += cat(parameters.at(i).name, norms[i]);
  }
  const auto summaries =
      gather_values(parallel.group(), Summary{total, experts.empty() ? 0 : hash_of(experts)});
  double largest = 0;
  for (const Summary& summary : summaries) {
    if (!std::isfinite(summary.total)) return;
    largest = std::max(largest, summary.total);
  }
  if (largest == 0) return;
  validate_experts(summaries);
  const auto data_groups = parallel.sync().data_groups();
  for (std::size_t c = 0; c < data_groups.size(); ++c) {
    const auto& members = data_groups[c].parameters;
    std::vector<double> joined(members.size());
    std::ranges::transform(members, joined.begin(), [&](std::size_t i) { return norms[i]; });
    parallel.sync().sharding().join_norms(c, joined, 2);
    for (std::size_t i = 0; i < members.size(); ++i) norms[members[i]] = joined[i];
  }

  const Directory& directory = parallel.layout()->directory();
  const auto arrived = parallel.layout()->to_directory(parallel.group(), norms);
  const auto validate_all = [&] {
    for (const Listing& listing : directory.listings) {
      validate_listing(directory, listing, arrived, kSlackOfTotal * largest);
    }
  };
  raise_on_all_ranks(parallel.group(), validate_all, false);
  done_ = true;
}

}  // namespace halfstep
