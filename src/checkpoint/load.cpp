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
  std::vector<const Target*> targets;
  std::size_t moments = 0;
};

void add_history(const Target& target, History& history) {
  history.targets.push_back(&target);
  const auto& pieces = target.record->pieces;
  const bool alike = std::ranges::all_of(pieces, [&](const StoredPiece& piece) {
    return piece.step == pieces[0].step && piece.group == pieces[0].group;
  });
  history.moments = std::max(history.moments, target.record->slots.size() - 1);
  // Layers that share a name may have taken different numbers of steps.
  for (const StoredPiece& piece : pieces) {
    if (!alike && !overlap(target.uncut, piece.part)) continue;
    history.steps.insert(piece.step);
    if (piece.group) history.groups.insert(*piece.group);
    const bool has_master = target.record->slots[0].name == "master";
    history.trained = history.trained || (has_master && (alike || piece.step > 0));
    if (alike) break;
  }
}

class Loader {
 public:
  /// Collective. Verifies everything, and changes nothing.
  Loader(const Path& folder, const Contents& contents, const LoadOptions& options)
      : contents_(contents), options_(options), group_(ranks_of(contents)) {
    raise_on_all_ranks(*group_, [&] {
      local_parts_ = local_parts_of(contents);
      require(std::ranges::count(local_parts_, TensorKind::extra, &LocalPart::kind) == 0,
              "load hands back the extra tensors, and takes none.");
      stagers_ = std::make_unique<StagerPool>(stagers_for(contents, local_parts_));
      archive_ = std::make_unique<Archive>(folder);
      if (group_->rank() == 0) archive_->check_sizes();
    });
    check_agreement();
    find_targets();
    raise_on_all_ranks(*group_, [&] { find_histories(); });
    prove(*group_, *archive_, targets_, options.moments, *stagers_);
    raise_on_all_ranks(*group_, [&] {
      read_extra();
      if (options.accept) options.accept(loaded_);
    });
  }

  /// Collective. Writes the checkpoint into the model and the optimizer.
  Loaded commit() {
    raise_on_all_ranks(*group_, [&] { make_state(); });
    raise_on_all_ranks(*group_, [&] {
      for (const Target& target : targets_) fill(target);
      if (options_.moments) fill_all_codes();
      if (contents_.optimizer != nullptr) set_settings(*contents_.optimizer);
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
  [[nodiscard]] const Manifest& manifest() const { return archive_->manifest(); }
  [[nodiscard]] const std::string& path() const { return archive_->folder().native(); }

  void check_agreement() {
    const std::array<u64, 2> own{archive_->identity(),
                                 (options_.moments ? 1U : 0U) + (options_.strict ? 2U : 0U)};
    const auto all = gather_values(*group_, own);
    for (std::size_t rank = 1; rank < all.size(); ++rank) {
      require<CheckpointError>(all[rank][0] == all[0][0], "Ranks 0 and ", rank,
                               " found different checkpoints. All must load the same folder.");
      require(all[rank][1] == all[0][1], "Ranks 0 and ", rank, " differ in `moments` or `strict`.");
    }
  }

  void find_targets() {
    Matches matches = match(*group_, manifest(), local_parts_, contents_.has_model);
    require<CheckpointError>(matches.unmatched.empty() || !options_.strict, "The checkpoint '",
                             path(), "' does not fit. ", matches.unmatched,
                             " To load what matches, turn `strict` off.");
    loaded_.ranks = manifest().ranks;
    loaded_.unmatched = matches.unmatched;
    targets_ = std::move(matches.targets);
  }

  void find_histories() {
    if (contents_.optimizer == nullptr) return;
    const StateView view(*contents_.optimizer);
    for (const Target& target : targets_) {
      if (const auto index = target.local_part->parameter) add_history(target, histories_[*index]);
    }
    loaded_.groups.resize(view.groups().size());
    if (!options_.moments) return;
    require<CheckpointError>(manifest().moments && manifest().run, "The checkpoint '", path(),
                             "' was saved without ", manifest().run ? "moments" : "an optimizer",
                             ". To load the weights and the loss scale, turn `moments` off.");
    std::vector<std::set<std::size_t>> sources(loaded_.groups.size());
    for (const auto& [index, history] : histories_) {
      const Entry& entry = view.entry(index);
      for (const Target* target : history.targets) {
        const math::RuleInfo* saved = target->record->rule;
        require<CheckpointError>(saved == entry.rule || history.groups.empty(), "The checkpoint '",
                                 path(), "' has the state of the rule ", saved->name, " for '",
                                 entry.name, "', and this optimizer's is ", entry.rule->name,
                                 ". To load the weights and the loss scale, turn `moments` off.");
      }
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

  void read_extra() {
    for (const Record& record : manifest().records) {
      const bool own = manifest().ranks == group_->size() && record.rank == group_->rank();
      const bool wanted = !record.rank || own || options_.all_ranks_extra;
      if (record.kind != TensorKind::extra || !wanted) continue;
      archive_->check_arrays(record);
      const Slot& slot = record.slots[0];
      const auto memory =
          cpu::allocate_host(record.elements() * slot.type.size(), Paging::on_write, 0);
      const Tensor tensor{{memory.get(), slot.type.carrier, record.shape,
                           dense_strides(record.shape, row_major(record.shape.size()))},
                          memory};
      copy(record, slot, whole_part(record.shape), {tensor, 0}, std::nullopt);
      if (fingerprint_of(tensor.data, slot.type, record.elements(), 0) != slot.fingerprint) {
        archive_->blame(record, slot, *stagers_);
      }
      loaded_.extra.push_back({record.name, tensor, std::string(slot.type.name),
                               record.rank.has_value(), record.rank.value_or(0)});
    }
  }

  /// Allocates state for all saved moments, including those that the settings now leave unused.
  void make_state() {
    if (contents_.optimizer == nullptr) return;
    const StateView view(*contents_.optimizer);
    std::vector<std::size_t> lacking;
    std::vector<std::size_t> moments;
    for (const auto& [index, history] : histories_) {
      const auto& state = view.entry(index).state;
      const bool enough = state && (!options_.moments || state->moments.size() >= history.moments);
      if (!history.trained || enough) continue;
      lacking.push_back(index);
      if (options_.moments) moments.push_back(history.moments);
    }
    try {
      view.add_state(lacking, moments);
    } catch (const std::bad_alloc&) {
      throw CheckpointError("There is no memory for the optimizer's state.");
    }
  }

  void copy(const Record& record, const Slot& slot, const Part& part, const ElementView& window,
            const std::optional<ElementView>& extra) {
    const DType dtype = window.view.dtype;
    archive_->read(record, slot, part, *stagers_, [&](const Batch& batch, HostStager& stager) {
      void* values = stager.begin_write(window, batch.first, batch.count, 0);
      Rest rest = rounding_of(*record.rule);
      if (extra)
        rest = {stager.begin_write(*extra, batch.first, batch.count, 1), extra->view.dtype};
      for (const Move& move : batch.moves) {
        const i64 at = move.local - batch.first;
        if (slot.coded()) {
          const auto moment = static_cast<std::size_t>(&slot - record.slots.data()) - 1;
          decode_move(move, record.rule->is_square(moment),
                      cpu::advanced(values, at, size_of(dtype)), dtype);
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
    const auto& [local_part, record, part, uncut] = target;
    const auto state = state_of(*local_part, contents_);
    copy(*record, record->slots[0], part, local_part->value, state ? state->extra : std::nullopt);
    if (!state || !options_.moments) return;
    std::size_t slot = 1;
    for (const ElementView& moment : state->moments) {
      if (!state->scales.empty()) break;
      if (slot < record->slots.size()) {
        copy(*record, record->slots[slot++], part, moment, std::nullopt);
      } else {
        zero(moment, part.elements());
      }
    }
    const History& history = histories_[local_part->parameter.value()];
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
    }
    optimizer.set_run_state(run);
  }

  const Contents& contents_;
  const LoadOptions& options_;
  std::shared_ptr<Communicator> group_;
  std::vector<LocalPart> local_parts_;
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
