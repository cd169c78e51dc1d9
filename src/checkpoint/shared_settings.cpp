#include "checkpoint/shared_settings.h"

#include <map>

#include "comm/collectives.h"
#include "step/state_view.h"

namespace halfstep::checkpoint {
namespace {

struct Seed {
  u64 is_set;
  u64 value;
};

/// A manifest holds one seed. If the ranks' differ it stores none, and each keeps its own at a
/// load.
std::optional<u64> common_seed(Communicator& group, std::optional<u64> own) {
  std::optional<u64> common;
  for (const auto [is_set, value] : gather_values(group, Seed{own ? 1U : 0U, own.value_or(0)})) {
    if (is_set == 0) continue;
    if (common && common != value) return std::nullopt;
    common = value;
  }
  return common;
}

}  // namespace

std::vector<std::size_t> share_settings(Communicator& group, Optimizer* optimizer,
                                        const SaveOptions& options, Manifest& manifest) {
  // The settings travel as a manifest that has nothing else.
  std::string text;
  std::optional<u64> seed;
  raise_on_all_ranks(group, [&] {
    Manifest own{.moments = options.moments};
    if (optimizer != nullptr) {
      own.run = optimizer->run_state();
      std::swap(seed, own.run->seed);
      for (const auto& [name, rule, hyperparameters, matrices] : StateView(*optimizer).groups()) {
        const std::size_t g = own.groups.size();
        const std::string notes = g < options.group_notes.size() ? options.group_notes[g] : "";
        own.groups.push_back({g, name, hyperparameters, notes, rule->name});
      }
    }
    text = print_manifest(own);
  });
  seed = common_seed(group, seed);
  const DistinctTexts distinct = distinct_texts(group, text);

  std::map<std::string, std::size_t> places;
  std::vector<std::size_t> own_places;
  for (std::size_t i = 0; i < distinct.texts.size(); ++i) {
    const Manifest heard = parse_manifest(distinct.texts[i], kManifestName);
    const int rank = distinct.first_ranks[i];
    if (i == 0) manifest.moments = heard.moments;
    require(heard.moments == manifest.moments, "Ranks 0 and ", rank, " differ in `moments`.");
    if (!manifest.run) manifest.run = heard.run;
    require(
        !heard.run || print_manifest({.run = heard.run}) == print_manifest({.run = manifest.run}),
        "The optimizer of rank ", rank, " differs from an earlier rank's in its count of steps ",
        "or its loss scale. To save optimizers that do not step together, give each a group.");
    for (const SavedGroup& saved : heard.groups) {
      const auto [place, fresh] =
          places.emplace(print_manifest({.groups = {saved}}), places.size());
      if (fresh) manifest.groups.push_back(saved);
      if (i == distinct.own) own_places.push_back(place->second);
    }
  }
  if (manifest.run) manifest.run->seed = seed;
  return own_places;
}

}  // namespace halfstep::checkpoint
