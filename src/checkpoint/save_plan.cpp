#include "checkpoint/save_plan.h"

#include <algorithm>
#include <map>
#include <set>

#include "comm/collectives.h"
#include "comm/wire.h"
#include "layout/directory.h"
#include "step/state_view.h"

namespace halfstep::checkpoint {
namespace {

constexpr i64 kSampleElements = 4096;

/// One rank's local part, as rank 0 receives it.
struct Offer {
  int rank;
  std::size_t local_part;
  TensorKind kind;
  ElementType type;
  std::vector<std::string> aliases{};
  Part part{};
  i64 step = 0;  // Negative without state.
  std::optional<std::size_t> group{};
  u64 sample = 0;
  std::size_t moments = 0;
  DType moment_dtype = DType::float32;
  bool has_master = false;
  i64 phase = 0;
};

/// A fingerprint to compare replicas by. An optimizer that spans all ranks has checked its own.
u64 sample_of(const LocalPart& local_part, const Contents& contents, int ranks,
              HostStager& stager) {
  if (ranks == 1 || local_part.kind == TensorKind::extra) return 0;
  if (local_part.parameter && StateView(*contents.optimizer).ranks()->size() == ranks) return 0;
  const i64 all = local_part.part.elements();
  // The first elements tell large state apart, and reading all would take as long as saving it.
  const i64 count = local_part.kind == TensorKind::buffer ? all : std::min(all, kSampleElements);
  u64 sum = 0;
  for (i64 first = 0; first < count; first += kBatch) {
    const i64 length = std::min(kBatch, count - first);
    sum += fingerprint_of(stager.read(local_part.value, first, length, 0), local_part.type, length,
                          first);
  }
  return sum;
}

/// The optimizer's settings travel as a manifest that has nothing else.
std::string settings_of(const Contents& contents, const SaveOptions& options) {
  Manifest settings;
  settings.moments = options.moments;
  if (contents.optimizer == nullptr) return print_manifest(settings);
  settings.run = contents.optimizer->run_state();
  for (const auto& [name, rule, hyperparameters] : StateView(*contents.optimizer).groups()) {
    const std::size_t g = settings.groups.size();
    const std::string notes = g < options.group_notes.size() ? options.group_notes[g] : "";
    settings.groups.push_back({g, name, hyperparameters, notes, rule->name});
  }
  return print_manifest(settings);
}

std::string offers_of(const Communicator& group, const Contents& contents,
                      const SaveOptions& options, const std::vector<LocalPart>& local_parts,
                      HostStager& stager) {
  Writer out;
  out.text(settings_of(contents, options));
  for (std::size_t i = 0; i < local_parts.size(); ++i) {
    const LocalPart& local_part = local_parts[i];
    if (local_part.kind == TensorKind::extra && !local_part.per_rank && group.rank() != 0) continue;
    out.text(local_part.name);
    out.number(local_part.instance);
    out.number(local_part.per_rank ? 1 : 0);
    out.number(static_cast<i64>(i));
    out.number(static_cast<i64>(local_part.kind));
    out.text(local_part.type.name);
    out.number(std::ssize(local_part.aliases));
    for (const std::string& alias : local_part.aliases) out.text(alias);
    out.text(encode(local_part.part));
    const auto state = state_of(local_part, contents);
    out.number(
        state ? static_cast<i64>(*static_cast<const double*>(stager.read(state->step, 0, 1, 0)))
              : -1);
    out.number(local_part.parameter
                   ? StateView(*contents.optimizer).entry(*local_part.parameter).group
                   : -1);
    out.number(static_cast<i64>(sample_of(local_part, contents, group.size(), stager)));
    out.number(state && options.moments ? std::ssize(state->moments) : 0);
    out.number(state && !state->moments.empty() ? static_cast<i64>(state->moments[0].view.dtype)
                                                : 0);
    out.number(state && state->extra ? 1 : 0);
    out.number(state ? state->phase : 0);
  }
  return out.bytes();
}

class Planner {
 public:
  explicit Planner(const std::vector<std::string>& messages)
      : replies_(messages.size()), loads_(messages.size()) {
    manifest_.ranks = static_cast<int>(messages.size());
    for (int rank = 0; rank < manifest_.ranks; ++rank) hear(rank, Reader(messages[rank]));
    for (auto& [key, instances] : tensors_) {
      const auto& [extra, name, rank] = key;
      std::size_t ordinal = 0;
      for (auto& [instance, offers] : instances) {
        add_tensor(instance_name(name, ordinal++, instances.size()), rank, offers);
      }
    }
    // Assign the largest parts first, each to the replica that has least to write.
    std::ranges::stable_sort(duties_, std::greater{}, &Duty::bytes);
    for (const Duty& duty : duties_) assign(duty);
  }

  Manifest take_manifest() { return std::move(manifest_); }
  [[nodiscard]] std::vector<std::string> replies() const {
    std::vector<std::string> texts(replies_.size());
    std::ranges::transform(replies_, texts.begin(), &Writer::bytes);
    return texts;
  }

 private:
  using Replicas = std::vector<const Offer*>;
  struct Duty {
    std::size_t record;
    Replicas replicas;
    u64 bytes;
  };

  /// The seed shared by this run and those received before. A manifest holds only one, so if the
  /// ranks' seeds differ it stores none, and each rank keeps its own at a load.
  std::optional<u64> common_seed(const RunState& run) {
    if (run.seed) seeds_.insert(*run.seed);
    return seeds_.size() == 1 ? std::optional(*seeds_.begin()) : std::nullopt;
  }

  /// Returns where each of the rank's groups is in the manifest. Equal ones are stored once.
  std::vector<std::size_t> hear_settings(int rank, std::string_view text) {
    const auto known = heard_.find(text);
    if (known != heard_.end()) return known->second;
    Manifest settings = parse_manifest(text, kManifestName);
    if (rank == 0) manifest_.moments = settings.moments;
    require(settings.moments == manifest_.moments, "Ranks 0 and ", rank, " differ in `moments`.");
    if (!manifest_.run) manifest_.run = settings.run;
    if (settings.run) settings.run->seed = manifest_.run.value().seed = common_seed(*settings.run);
    require(!settings.run ||
                print_manifest({.run = settings.run}) == print_manifest({.run = manifest_.run}),
            "The optimizer of rank ", rank,
            " differs from an earlier rank's in its count of steps ",
            "or its loss scale. To save optimizers that do not step together, give each a group.");
    std::vector<std::size_t> places;
    for (const SavedGroup& group : settings.groups) {
      const auto [place, fresh] =
          groups_.emplace(print_manifest({.groups = {group}}), groups_.size());
      if (fresh) manifest_.groups.push_back(group);
      places.push_back(place->second);
    }
    return heard_[text] = places;
  }

  void hear(int rank, Reader in) {
    const auto groups = hear_settings(rank, in.text());
    while (!in.done()) {
      const std::string name(in.text());
      const i64 instance = in.number();
      const auto own = in.number() != 0 ? std::optional(rank) : std::nullopt;
      Offer offer{rank, static_cast<std::size_t>(in.number()), static_cast<TensorKind>(in.number()),
                  element_type(in.text()).value()};
      for (i64 count = in.number(); count > 0; --count) offer.aliases.emplace_back(in.text());
      offer.part = decode_part(in.text());
      offer.step = in.number();
      if (const i64 group = in.number(); group >= 0) offer.group = groups.at(group);
      offer.sample = static_cast<u64>(in.number());
      offer.moments = static_cast<std::size_t>(in.number());
      offer.moment_dtype = static_cast<DType>(in.number());
      offer.has_master = in.number() != 0;
      offer.phase = in.number();
      tensors_[{offer.kind == TensorKind::extra, name, own}][instance].push_back(std::move(offer));
    }
  }

  /// The holders of each part that has elements, or else of the empty tensor.
  static std::vector<Replicas> parts_of(const std::string& name, std::vector<Offer>& offers) {
    std::vector<Part> parts(offers.size());
    std::ranges::transform(offers, parts.begin(), &Offer::part);
    const Part known = known_part(parts);
    std::map<std::string, Replicas> by_part;
    for (Offer& offer : offers) {
      if (!offer.part.shape_known()) offer.part = with_product_of(offer.part, known);
      require(offer.part.shape == known.shape && offer.type == offers[0].type, "'", name, "' is ",
              offers[0].type.name, " ", known.shape, " on one rank, but ", offer.type.name, " ",
              offer.part.shape, " on rank ", offer.rank, ".", kHowToName);
      if (whole_part(known.shape).elements() == 0) {
        offer.part = whole_part(known.shape);
      } else if (offer.part.elements() == 0) {
        continue;
      }
      by_part[encode(offer.part)].push_back(&offer);
    }
    parts.clear();
    std::vector<int> ranks;
    std::vector<Replicas> all;
    for (auto& [bytes, replicas] : by_part) {
      parts.push_back(replicas[0]->part);
      ranks.push_back(replicas[0]->rank);
      all.push_back(std::move(replicas));
    }
    check_cover(name, known.shape, parts, ranks);
    return all;
  }

  void add_tensor(const std::string& name, std::optional<int> rank, std::vector<Offer>& offers) {
    const auto parts = parts_of(name, offers);
    for (const Replicas& replicas : parts) {
      for (std::size_t i = 1; i < replicas.size(); ++i) {
        require(replicas[i]->rank != replicas[i - 1]->rank, "Rank ", replicas[i]->rank,
                " has two tensors named '", name, "'. Give each a name of its own.");
      }
      const Offer& first = *replicas[0];
      const auto odd = std::ranges::find_if(replicas, [&](const Offer* offer) {
        return offer->kind == first.kind && offer->sample != first.sample;
      });
      if (odd == replicas.end()) continue;
      require(first.kind >= TensorKind::buffer && parts.size() == 1, "Ranks ", first.rank, " and ",
              (*odd)->rank, " both hold '", name, "', with different values, and a checkpoint ",
              "would keep one. If each rank trains a model of its own, give each a group.",
              kHowToName);
      for (const Offer* offer : replicas) add_record(name, offer->rank, {{offer}});
      return;
    }
    add_record(name, rank, parts);
  }

  /// The slots of a parameter for which some rank has state.
  static std::vector<Slot> slots_of(const Record& record, const std::vector<Replicas>& parts) {
    std::vector<Slot> slots{{"master", record.type}};
    const Offer* most = nullptr;
    for (const Replicas& replicas : parts) {
      for (const Offer* offer : replicas) {
        if (offer->has_master) slots[0].type = element_type(DType::float32);
        if (offer->moments == 0) continue;
        require(most == nullptr || most->moment_dtype == offer->moment_dtype, "The parts of '",
                record.name, "' have moments of different formats, and a checkpoint gives it one.");
        if (most == nullptr || offer->moments > most->moments) most = offer;
      }
    }
    for (std::size_t k = 0; most != nullptr && k < most->moments; ++k) {
      slots.push_back({record.rule->state[k].name, element_type(most->moment_dtype)});
    }
    return slots;
  }

  [[nodiscard]] const math::RuleInfo& rule_of(const std::string& name,
                                              const std::vector<Replicas>& parts) const {
    std::set<std::string> rules;
    for (const Replicas& replicas : parts) {
      for (const Offer* offer : replicas) {
        if (offer->group) rules.insert(manifest_.groups[*offer->group].rule);
      }
    }
    if (rules.empty()) return math::rule_named("adamw");
    require(rules.size() == 1, "'", name, "' has the rule ", *rules.begin(), " on one rank, and ",
            *rules.rbegin(), " on another.");
    return math::rule_named(*rules.begin());
  }

  void add_record(const std::string& name, std::optional<int> rank, std::vector<Replicas> parts) {
    const Offer& first = *parts.at(0).at(0);
    Record record{name, first.kind, rank, first.part.shape, first.type};
    std::set<std::string> aliases;
    bool trained = false;
    for (Replicas& replicas : parts) {
      i64 step = -1;
      for (const Offer* offer : replicas) {
        record.kind = std::min(record.kind, offer->kind);
        aliases.insert(offer->aliases.begin(), offer->aliases.end());
        step = std::max(step, offer->step);
      }
      // A tied copy may be frozen, or in no optimizer.
      std::erase_if(replicas, [step](const Offer* offer) { return offer->step < step; });
      trained = trained || step >= 0;
    }
    record.rule = &rule_of(name, parts);
    record.aliases.assign(aliases.begin(), aliases.end());
    record.slots = trained ? slots_of(record, parts) : std::vector<Slot>{{"value", record.type}};
    for (Replicas& replicas : parts) {
      const u64 bytes = replicas[0]->part.elements() * record.slots[0].type.size();
      duties_.push_back(
          {manifest_.records.size(), std::move(replicas), bytes * record.slots.size()});
    }
    manifest_.records.push_back(std::move(record));
  }

  void assign(const Duty& duty) {
    const Offer& offer =
        *std::ranges::min(duty.replicas, {}, [&](const Offer* o) { return loads_[o->rank]; });
    loads_[offer.rank] += duty.bytes;
    Record& record = manifest_.records[duty.record];
    record.pieces.push_back({static_cast<std::size_t>(offer.rank),
                             static_cast<i64>(offer.local_part), offer.part,
                             std::max<i64>(offer.step, 0), offer.group, offer.phase});
    Writer& reply = replies_[offer.rank];
    reply.number(static_cast<i64>(offer.local_part));
    reply.text(record.name);
    reply.text(encode(offer.part));
    reply.number(std::ssize(record.slots));
    for (const Slot& slot : record.slots) {
      reply.text(slot.name);
      reply.text(slot.type.name);
    }
  }

  Manifest manifest_;
  std::map<std::string_view, std::vector<std::size_t>> heard_;
  std::map<std::string, std::size_t> groups_;
  std::map<std::tuple<bool, std::string, std::optional<int>>, std::map<i64, std::vector<Offer>>>
      tensors_;
  std::set<u64> seeds_;
  std::vector<Duty> duties_;
  std::vector<Writer> replies_;
  std::vector<u64> loads_;
};

}  // namespace

SavePlan plan_save(Communicator& group, const Contents& contents, const SaveOptions& options,
                   const std::vector<LocalPart>& local_parts, HostStager& stager) {
  std::string offers;
  raise_on_all_ranks(group,
                     [&] { offers = offers_of(group, contents, options, local_parts, stager); });
  SavePlan plan;
  const std::string reply = ask_rank_0(group, offers, [&](const auto& messages) {
    Planner planner(messages);
    plan.manifest = planner.take_manifest();
    return planner.replies();
  });
  for (Reader in(reply); !in.done();) {
    plan.assignments.push_back({static_cast<std::size_t>(in.number()),
                                std::string(in.text()),
                                decode_part(in.text()),
                                {}});
    for (i64 count = in.number(); count > 0; --count) {
      plan.assignments.back().slots.push_back(
          {std::string(in.text()), element_type(in.text()).value()});
    }
  }
  return plan;
}

}  // namespace halfstep::checkpoint
