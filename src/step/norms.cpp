#include "step/norms.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <set>

#include "core/float_mode.h"

namespace halfstep {
namespace {

struct Measured {
  math::Totals totals;
  u64 present;
};

std::vector<Measured> shares_of(const SyncScope& scope, double norm_type, double factor,
                                std::span<const std::optional<double>> known) {
  const auto& [parameters, device, stand_ins, threads] = scope;
  std::vector<Measured> shares;
  for (math::Totals totals : device.measure_each(parameters, norm_type, threads)) {
    const std::size_t i = shares.size();
    const auto given = i < known.size() ? known[i] : std::nullopt;
    if (given) totals = math::totals_with_norm(*given, norm_type);
    if (std::isnan(factor)) totals.largest_seen = math::magnitude_bits(factor);
    if (factor != 1) totals = math::scaled_totals(totals, factor, norm_type);
    if (!parameters.at(i).counted) totals = {{}, 0, totals.largest_seen};
    shares.push_back({totals, parameters.at(i).stepped() ? 1U : 0U});
  }
  return shares;
}

constexpr double kAbsent = -1;

}  // namespace

std::vector<std::optional<double>> norm_of_each(const ParallelContext& parallel,
                                                const SyncScope& scope, double norm_type,
                                                double factor) {
  const DefaultFloatMode mode;
  const auto norm_of = [norm_type](const std::vector<Measured>& shares, const auto& which) {
    math::Merged merged{};
    u64 present = 0;
    for (const std::size_t i : which) {
      math::merge(merged, shares[i].totals, norm_type);
      present |= shares[i].present;
    }
    return present != 0 ? math::norm_of(merged, norm_type) : kAbsent;
  };

  const auto own = shares_of(scope, norm_type, factor, {});
  std::vector<double> norms;
  if (const Layout* layout = parallel.layout()) {
    const auto arrived = layout->to_directory(parallel.group(), own);
    std::vector<double> replies(arrived.size());
    for (const Listing& listing : layout->directory().listings) {
      // A duplicate whose original goes by another name is reported under that name alone.
      const auto is_duplicate = [&](std::size_t h) {
        return layout->directory().holders[h].duplicate;
      };
      const bool elsewhere = std::ranges::all_of(listing.holders, is_duplicate);
      const double norm = elsewhere ? kAbsent : norm_of(arrived, listing.holders);
      for (const std::size_t holder : listing.holders) replies[holder] = norm;
    }
    norms = layout->from_directory(parallel.group(), replies);
  } else {
    for (std::size_t i = 0; i < own.size(); ++i) norms.push_back(norm_of(own, std::array{i}));
  }
  std::vector<std::optional<double>> found;
  found.reserve(norms.size());
  for (const double norm : norms)
    found.push_back(norm == kAbsent ? std::nullopt : std::optional(norm));
  return found;
}

double norm_of_all(const ParallelContext& parallel, const SyncScope& scope, double norm_type,
                   double max_norm, std::span<const std::optional<double>> known) {
  const DefaultFloatMode mode;
  math::Merged own{};
  for (const Measured& share : shares_of(scope, norm_type, 1, known)) {
    math::merge(own, share.totals, norm_type);
  }
  struct Message {
    math::Merged merged;
    double norm_type;
    double max_norm;
  };
  const auto messages = gather_values(parallel.group(), Message{own, norm_type, max_norm});
  math::Merged all{};
  for (const Message& sent : messages) {
    const Message& first = messages[0];
    require(sent.norm_type == first.norm_type && sent.max_norm == first.max_norm,
            "All ranks must clip alike, but max_norm and norm_type are ", first.max_norm, " and ",
            first.norm_type, " on one, and ", sent.max_norm, " and ", sent.norm_type,
            " on another.");
    math::merge(all, sent.merged, norm_type);
  }
  return math::norm_of(all, norm_type);
}

void check_writable(Entries entries) {
  for (const Entry& entry : entries) {
    require<StepError>(!entry.gradient || !may_overlap_itself(*entry.gradient), "The gradient of '",
                       entry.name, "' is expanded, so it cannot be scaled in place. Clone it.");
    require<StepError>(!entry.gradient || entry.gradient->device == entry.weight.device,
                       "The gradient of '", entry.name, "' is offloaded, so it cannot be scaled ",
                       "in place. Give the optimizer a max_grad_norm.");
  }
}

void scale_gradients(Entries entries, DeviceContext& device, double factor, int threads) {
  ChunkList list{.threads = threads};
  std::set<void*> scaled;  // Two parameters may have been given one gradient.
  for (const Entry& entry : entries) {
    if (!entry.gradient || entry.gradient->elements() == 0) continue;
    if (!scaled.insert(entry.gradient->data).second) continue;
    const Start gradient{operand_of(*entry.gradient, entry.order, entry.name, list.layouts), 0};
    add_copy(list, gradient, gradient, entry.weight.elements());
  }
  device.ops().copy(list, math::Copy::scaled, factor);
  device.ops().finish();
}

}  // namespace halfstep
