#include <halfstep/checkpoint.h>

#include <algorithm>
#include <cstring>
#include <set>

#include "backend/cpu/cpu_backend.h"
#include "backend/cpu/staging.h"
#include "checkpoint/load_stages.h"
#include "comm/collectives.h"
#include "core/text.h"
#include "step/options.h"
#include "step/state_view.h"

namespace halfstep {
namespace checkpoint {
namespace {

/// The step counts, groups and moments that the stored pieces of one parameter record.
struct History {
  std::set<i64> steps;
  std::set<std::size_t> groups;
  bool trained = false;
  bool averaged = false;
  std::vector<const Target*> targets;
  std::size_t moments = 0;
};

void add_history(const Target& target, const math::RuleInfo& rule, History& history) {
  history.targets.push_back(&target);
  const StoredTensor& stored = target.stored;
  for (std::size_t k = 0; k < rule.state.size(); ++k) {
    if (stored.record.slot_named(rule.state[k].name))
      history.moments = std::max(history.moments, k + 1);
  }
  history.averaged = history.averaged || stored.record.slot_named(math::kAverage).has_value();
  const bool has_master = stored.record.slots[0].name == kMaster;
  for (const auto& [step, group] : stored.histories) {
    history.steps.insert(step);
    if (group) history.groups.insert(*group);
    history.trained = history.trained || (has_master && (stored.one_history || step > 0));
  }
}

class Loader {
 public:
  /// Collective. Verifies everything, and changes nothing.
  Loader(const Path& folder, const Contents& contents, const LoadOptions& options)
      : contents_(contents), options_(options), group_(ranks_of(contents)) {
    std::vector<LocalPart> local_parts;
    raise_on_all_ranks(*group_, [&] {
      volume_ = Volume::at(folder, contents.store);
      local_parts = local_parts_of(contents);
    });
    check_agreement();
    catalog_ = std::make_unique<Catalog>(*group_, *volume_);
    archive_ = std::make_unique<Archive>(*volume_, manifest());
    raise_on_all_ranks(*group_, [&] {
      if (options.more_tensors) {
        for (const NamedTensor& named : options.more_tensors(summary_of(manifest()))) {
          local_parts.push_back(local_part_of(named));
        }
      }
      require(std::ranges::count(local_parts, TensorKind::extra, &LocalPart::kind) == 0,
              "load hands back the extra tensors, and takes none.");
      stagers_ = std::make_unique<StagerPool>(stagers_for(contents, local_parts));
    });
    find_targets(std::move(local_parts));
    find_extra();
    raise_on_all_ranks(*group_, [&] { find_histories(); });
    prove(*group_, *archive_, targets_, options.moments, *stagers_);
    raise_on_all_ranks(*group_, [&] {
      for (const Target& target : targets_) {
        if (target.local.hand_back) hand_back(target);
      }
      if (options.accept) options.accept(loaded_);
    });
  }

  /// Collective. Writes the checkpoint into the model and the optimizer.
  Loaded commit() {
    raise_on_all_ranks(*group_, [&] { make_state(); });
    raise_on_all_ranks(*group_, [&] {
      for (const Target& target : targets_) fill(target);
      if (options_.moments) fill_all_codes();
      if (contents_.optimizer == nullptr) return;
      set_settings(*contents_.optimizer);
      if (options_.moments && covers_all_state(*contents_.optimizer))
        contents_.optimizer->mark_restored();
    });
    if (contents_.optimizer != nullptr) {  // Under ZeRO each rank has read only its shards.
      std::vector<std::size_t> loaded;
      loaded.reserve(histories_.size());
      for (const auto& [index, history] : histories_) loaded.push_back(index);
      StateView(*contents_.optimizer).gather_weights(loaded, threads_for(contents_.threads));
    }
    return std::move(loaded_);
  }

 private:
  [[nodiscard]] const Manifest& manifest() const { return catalog_->manifest(); }
  [[nodiscard]] const std::string& path() const { return volume_->folder(); }

  [[nodiscard]] bool covers_all_state(const Optimizer& optimizer) const {
    for (std::size_t i = 0; i < optimizer.size(); ++i) {
      if (optimizer.state(i) != nullptr && !histories_.contains(i)) return false;
    }
    return true;
  }

  void check_agreement() {
    const std::array own{options_.moments, options_.strict, options_.all_ranks_extra};
    const auto all = gather_values(*group_, own);
    for (std::size_t rank = 1; rank < all.size(); ++rank) {
      require(all[rank] == all[0], "Ranks 0 and ", rank,
              " differ in `moments`, `strict` or `per_rank`.");
    }
  }

  void find_targets(std::vector<LocalPart> local_parts) {
    Matches matches = match(*group_, *catalog_, std::move(local_parts), contents_.has_model);
    require<CheckpointError>(matches.unmatched.empty() || !options_.strict, "The checkpoint '",
                             path(), "' does not fit. ", matches.unmatched,
                             " To load what matches, turn `strict` off.");
    loaded_.ranks = manifest().ranks;
    loaded_.unmatched = matches.unmatched;
    targets_ = std::move(matches.targets);
  }

  void find_extra() {
    const auto is_per_rank = [](const Record& record) {
      return record.kind == TensorKind::extra && record.first_rank;
    };
    const bool wants_own = manifest().ranks == group_->size() && !options_.all_ranks_extra;
    std::vector<Query> queries;
    for (std::size_t index = 0; index < manifest().records.size(); ++index) {
      const Record& record = manifest().records[index];
      if (record.kind == TensorKind::extra && (wants_own || !record.first_rank))
        queries.push_back({index});
    }
    auto found = catalog_->find(queries);
    std::erase_if(found, [rank = group_->rank()](const StoredTensor& tensor) {
      return tensor.record.first_rank.value_or(rank) != rank;
    });
    if (options_.all_ranks_extra)
      std::ranges::move(catalog_->all_copies(is_per_rank), std::back_inserter(found));
    for (StoredTensor& tensor : found) {
      const Record& record = tensor.record;
      targets_.push_back({{.name = record.name,
                           .kind = record.kind,
                           .part = whole_part(record.shape),
                           .hand_back = true},
                          std::move(tensor)});
    }
  }

  /// Throws unless the optimizer can go on from all the state that the target has.
  void check_state(const Target& target, const Entry& entry) const {
    const Record& record = target.stored.record;
    const char* way_out = " To load the weights and the loss scale, turn `moments` off.";
    require<CheckpointError>(record.rule.empty() || record.rule == entry.rule->name,
                             "The checkpoint '", path(), "' has the state of the rule ",
                             record.rule, " for '", entry.name, "', and this optimizer's is ",
                             entry.rule->name, ".", way_out);
    for (const Slot& slot : std::span(record.slots).subspan(1)) {
      if (slot.name == math::kAverage && !slot.coded()) continue;
      const auto known = std::ranges::find_if(
          entry.rule->state, [&](const auto& state) { return slot.name == state.name; });
      require<CheckpointError>(
          known != entry.rule->state.end() &&
              (!slot.coded() ||
               slot.square == entry.rule->is_square(known - entry.rule->state.begin())),
          "The checkpoint '", path(), "' has the state '", slot.name, "' for '", entry.name,
          "', which only a newer halfstep knows.", way_out);
    }
  }

  void find_histories() {
    if (contents_.optimizer == nullptr) return;
    const StateView view(*contents_.optimizer);
    for (const Target& target : targets_) {
      if (const auto index = target.local.parameter) {
        add_history(target, *view.entry(*index).rule, histories_[*index]);
      }
    }
    loaded_.groups.resize(view.groups().size());
    if (!options_.moments) return;
    require<CheckpointError>(manifest().moments && manifest().run, "The checkpoint '", path(),
                             "' was saved without ", manifest().run ? "moments" : "an optimizer",
                             ". To load the weights and the loss scale, turn `moments` off.");
    require<CheckpointError>(manifest().unknown.empty(), "The checkpoint '", path(), "' has ",
                             manifest().unknown,
                             ", which only a newer halfstep knows. To load the ",
                             "weights and the loss scale, turn `moments` off.");
    std::vector<std::set<std::size_t>> sources(loaded_.groups.size());
    for (const auto& [index, history] : histories_) {
      const Entry& entry = view.entry(index);
      for (const Target* target : history.targets) check_state(*target, entry);
      require<CheckpointError>(
          history.steps.size() <= 1, "The parts of '", entry.name, "' have ",
          "taken different numbers of steps, and one parameter has one count. ",
          "Keep them apart, or turn `moments` off.");
      sources[entry.group].insert(history.groups.begin(), history.groups.end());
    }
    for (std::size_t g = 0; g < sources.size(); ++g) choose_group(g, sources[g]);
    for (const auto& [index, history] : histories_) {
      const Entry& entry = view.entry(index);
      check_format(entry, history.moments);
      if (const auto& group = loaded_.groups[entry.group]) {
        check_format(entry,
                     entry.rule->formula(entry.rule->values(group->hyperparameters)).moments);
      }
    }
  }

  /// A group takes the saved settings of its parameters, or else those saved at its own index.
  void choose_group(std::size_t g, const std::set<std::size_t>& sources) {
    const auto& saved = manifest().groups;
    if (sources.empty()) {
      const auto same = std::ranges::find(saved, g, &SavedGroup::index);
      const bool suits = same != saved.end() && same->rule == contents_.optimizer->rule(g);
      if (suits && loaded_.unmatched.empty()) loaded_.groups[g] = *same;
      return;
    }
    const SavedGroup& first = saved[*sources.begin()];
    const bool alike = std::ranges::all_of(sources, [&](std::size_t source) {
      return saved[source].hyperparameters == first.hyperparameters;
    });
    if (alike) {
      loaded_.groups[g] = first;
      return;
    }
    const std::string flaw =
        cat("The parameters of group ", g, " were saved in groups with ", "different settings.");
    require<CheckpointError>(!options_.strict, flaw,
                             " To keep this optimizer's, turn `strict` off.");
    loaded_.unmatched += cat(loaded_.unmatched.empty() ? "" : " ", flaw);
  }

  void hand_back(const Target& target) {
    const Record& record = target.stored.record;
    const ElementType& type = record.slots[0].type;
    const auto memory = cpu::allocate_host(record.elements() * type.size(), Paging::on_write, 0);
    const Tensor tensor{{memory.get(), type.carrier, record.shape,
                         dense_strides(record.shape, row_major(record.shape.size()))},
                        memory};
    copy(target, 0, {tensor, 0}, std::nullopt);
    loaded_.extra.push_back({target.local.name, tensor, std::string(type.name),
                             record.first_rank.has_value(), record.first_rank.value_or(0),
                             record.kind, record.notes, target.local.instance});
  }

  /// Allocates state for all saved moments, including those that the settings now leave unused.
  void make_state() {
    if (contents_.optimizer == nullptr) return;
    const StateView view(*contents_.optimizer);
    std::vector<std::size_t> lacking;
    std::vector<std::size_t> moments;
    std::vector<std::size_t> averaged;
    std::vector<std::size_t> restarted;
    for (const auto& [index, history] : histories_) {
      (options_.moments && history.averaged ? averaged : restarted).push_back(index);
      const auto& state = view.entry(index).state;
      const bool enough = state && (!options_.moments || state->moments.size() >= history.moments);
      if (!history.trained || enough) continue;
      lacking.push_back(index);
      if (options_.moments) moments.push_back(history.moments);
    }
    try {
      view.add_state(lacking, moments);
      view.choose_averages(averaged, restarted);
    } catch (const std::bad_alloc&) {
      throw CheckpointError("There is no memory for the optimizer's state.");
    }
  }

  void copy(const Target& target, std::size_t index, const ElementView& window,
            const std::optional<ElementView>& extra) {
    const DType dtype = window.view.dtype;
    const Slot& slot = target.stored.record.slots[index];
    const Rest rounding = target.stored.record.rounding();
    archive_->read(
        target.stored, index, target.local.part, *stagers_,
        [&](const Batch& batch, HostStager& stager) {
          void* values = stager.begin_write(window, batch.first, batch.count, 0);
          Rest rest = rounding;
          if (extra)
            rest = {stager.begin_write(*extra, batch.first, batch.count, 1), extra->view.dtype};
          for (const Move& move : batch.moves) {
            const i64 at = move.local - batch.first;
            if (slot.coded()) {
              decode_move(move, slot.square, cpu::advanced(values, at, size_of(dtype)), dtype);
              continue;
            }
            convert(move.source, slot.type.carrier, move.count,
                    cpu::advanced(values, at, size_of(dtype)), dtype, rest.from(at));
          }
          stager.end_write(window, batch.first, batch.count, 0);
          if (extra) stager.end_write(*extra, batch.first, batch.count, 1);
        });
  }

  void zero(const ElementView& window, i64 elements) {
    stagers_->run(divide_up(elements, kBatch), [&](std::size_t job, HostStager& stager) {
      const i64 first = static_cast<i64>(job) * kBatch;
      const i64 count = std::min(kBatch, elements - first);
      std::memset(stager.begin_write(window, first, count, 0), 0,
                  count * size_of(window.view.dtype));
      stager.end_write(window, first, count, 0);
    });
  }

  void fill(const Target& target) {
    const LocalPart& local = target.local;
    if (local.hand_back) return;
    const auto state = state_of(local, contents_);
    copy(target, 0, local.value, state ? state->extra : std::nullopt);
    if (!state || !options_.moments) return;
    if (const auto& average = state->average) {
      copy(target, target.stored.record.slot_named(math::kAverage).value_or(0), *average,
           std::nullopt);
    }
    const math::RuleInfo& rule =
        *StateView(*contents_.optimizer).entry(local.parameter.value()).rule;
    for (std::size_t k = 0; state->scales.empty() && k < state->moments.size(); ++k) {
      if (const auto slot = target.stored.record.slot_named(rule.state[k].name)) {
        copy(target, *slot, state->moments[k], std::nullopt);
      } else {
        zero(state->moments[k], local.part.elements());
      }
    }
    const History& history = histories_[local.parameter.value()];
    // A step count starts with the first moment, and these are new.
    const bool fresh = history.steps.empty() || (history.moments == 0 && !state->moments.empty());
    HostStager& stager = stagers_->stager();
    *static_cast<double*>(stager.begin_write(state->step, 0, 1, 0)) =
        fresh ? 0 : static_cast<double>(*history.steps.begin());
    stager.end_write(state->step, 0, 1, 0);
  }

  /// Works by parameter, since the elements that share a scale may span several local parts.
  void fill_all_codes() {
    for (const auto& [index, history] : histories_) {
      const ParameterState* state = contents_.optimizer->state(index);
      for (std::size_t k = 0; state != nullptr && k < state->scales.size(); ++k) {
        fill_codes(*archive_, contents_, history.targets, k, *stagers_);
      }
    }
  }

  void set_settings(Optimizer& optimizer) const {
    for (std::size_t g = 0; g < loaded_.groups.size(); ++g) {
      if (const auto& group = loaded_.groups[g]) {
        optimizer.set_hyperparameters(g, group->hyperparameters);
      }
    }
    if (!manifest().run) return;
    RunState run = manifest().run.value();
    if (!options_.moments) {
      const RunState own = optimizer.run_state();
      run.steps = own.steps;
      run.hopeless_skips = own.hopeless_skips;
      run.recent_norms = own.recent_norms;
      run.spikes_in_a_row = own.spikes_in_a_row;
      run.seed = own.seed;
      run.ema_steps = 0;
    }
    optimizer.set_run_state(run);
  }

  const Contents& contents_;
  const LoadOptions& options_;
  std::shared_ptr<Communicator> group_;
  std::shared_ptr<const Volume> volume_;
  std::unique_ptr<Catalog> catalog_;
  std::unique_ptr<StagerPool> stagers_;
  std::unique_ptr<Archive> archive_;
  std::vector<Target> targets_;
  std::map<std::size_t, History> histories_;  // Keyed by parameter index.
  Loaded loaded_;
};

}  // namespace
}  // namespace checkpoint

Loaded load(const std::filesystem::path& folder, const Contents& contents,
            const LoadOptions& options) {
  return checkpoint::Loader(folder, contents, options).commit();
}

}  // namespace halfstep
