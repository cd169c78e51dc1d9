#include "step/team.h"

#include <algorithm>
#include <cmath>
#include <map>

#include "comm/collectives.h"

namespace halfstep {
namespace {

// Replicas' gradients may differ by rounding, and one that is nothing but rounding by any factor.
constexpr double kRelativeSlack = 1e-2;
constexpr double kSlackOfTotal = 1e-4;

std::string traits_of(const Entry& entry, const Hyperparameters& h) {
  return cat(entry.weight.dtype, " with lr, betas, eps and weight_decay ", h.lr, ", ", h.beta1,
             ", ", h.beta2, ", ", h.eps, ", ", h.weight_decay, h.maximize ? " and maximize" : "");
}

/// All that must be equal for ranks to decide alike, as texts such as "norm_type 2".
std::string settings_of(const Options& options, const Parameters& parameters,
                        const LossScaling& scaling) {
  const auto or_none = [](const auto& value) { return value ? cat(*value) : "None"; };
  Writer list;
  list.text(cat("max_grad_norm ", or_none(options.max_grad_norm)));
  list.text(cat("norm_type ", options.norm_type));
  list.text(cat("clip_per_group ", options.clip_per_group));
  list.text(cat("max_skipped_steps ", or_none(options.max_skipped_steps)));
  list.text(cat("offload ", options.offload));
  list.text(cat("loss_scale ", scaling.describe()));
  list.text(cat(parameters.group_names().size(), " parameter groups (a group may be empty)"));
  for (const auto& name : parameters.group_names()) list.text(cat("a group named '", name, "'"));
  return list.bytes();
}

void check_settings(Communicator& group, const std::string& own) {
  const auto difference = first_difference(group, own);
  if (!difference) return;
  throw ArgumentError(cat("All ranks need the same options, but rank 0 has ", difference->first,
                          " and rank ", difference->rank, " has ", difference->other, "."));
}

void vet(const Directory& directory, const Listing& listing, const std::vector<double>& norms,
         double slack) {
  const auto by_norm = [&](std::size_t holder) { return norms[holder]; };
  std::map<double, int> guessed;
  for (const Replicas& replicas : listing.parts) {
    const auto [low, high] = std::ranges::minmax(replicas, {}, by_norm);
    require<StepError>(
        norms[high] - norms[low] <= kRelativeSlack * norms[high] + slack, "Ranks ",
        directory.holders[low].rank, " and ", directory.holders[high].rank, " hold '", listing.name,
        "' as replicas, but its gradient has the norms ", norms[low], " and ", norms[high],
        " there. If it is one tensor, sum or average its gradient before the step.", kHowToName);
    const Holder& holder = directory.holders[high];
    if (!holder.instance_guessed || norms[high] == 0) continue;
    const auto [twin, fresh] = guessed.emplace(norms[high], holder.rank);
    require<StepError>(fresh, "Ranks ", twin->second, " and ", holder.rank, " were taken to hold ",
                       "different experts as '", listing.name, "', but their gradients are the ",
                       "same. Give its group a data_group: the ranks that hold the same experts.");
  }
}

}  // namespace

Team::Team(const Parallel& parallel, std::vector<Placement> placements,
           const Parameters& parameters, const Options& options, LossScaling& scaling) {
  if (parallel.group) group_ = parallel.group;
  const auto entries = parameters.entries();
  std::vector<Holding> holdings;
  together(*group_, [&] {
    require(placements.empty() || placements.size() == entries.size(), "There are ",
            placements.size(), " placements for ", entries.size(), " parameters.");
    placements.resize(entries.size());
    for (std::size_t i = 0; i < entries.size(); ++i) {
      if (placements[i].name.empty()) placements[i].name = entries[i].name;
      holdings.push_back({placements[i], &entries[i].weight,
                          traits_of(entries[i], parameters.hyperparameters(entries[i].group))});
    }
    averager_ = Averager(parallel, parameters, placements);
    require(!averager_.active() || !alone(), "The parallel group has one rank, but must have all ",
            "ranks of the data groups.");
  });

  if (std::ranges::max(gather_values<char>(*group_, parameters.any_float16() ? 1 : 0)) != 0) {
    scaling.notice_float16();
  }
  check_settings(*group_, settings_of(options, parameters, scaling));
  layout_.emplace(*group_, holdings);
  together(*group_, [&] { averager_.check(parameters, placements); });
}

void Team::vet_replicas(const Parameters& parameters, Workbench& bench, int threads, bool failed) {
  if (vetted_ || alone()) return;
  std::vector<double> norms;
  double total = failed ? math::kInfinity : 0;
  if (!failed) {
    for (const math::Totals& totals : bench.measure_each(parameters, 2, threads)) {
      total = std::hypot(total, norms.emplace_back(math::norm_of({totals, 0}, 2)));
    }
  }
  const auto totals = gather_values(*group_, total);
  if (!std::ranges::all_of(totals, [](double norm) { return std::isfinite(norm); })) return;
  const double largest = std::ranges::max(totals);
  if (largest == 0) return;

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
