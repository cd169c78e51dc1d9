// What a Stepper does between steps: it is built, joins other ranks, and takes new parameters.
#include <algorithm>
#include <utility>

#include "core/text.h"
#include "step/options.h"
#include "step/stepper.h"
#include "zero/broadcast.h"

namespace halfstep {

Stepper::Stepper(std::vector<Group> groups, Options given)
    : options(std::move(given)),
      parameters(std::move(groups), options),
      backend(make_backend(parameters.device(), options)),
      bench(parameters.device(), options.allocator),
      scaling(options.loss_scale),
      log(options) {
  if (parameters.any_float16()) scaling.notice_float16();
  scaling.apply(*backend);
}

Stepper::~Stepper() {
  options.log = nullptr;  // Its owner may be half gone.
  try {
    journal.flush_log(context());
  } catch (...) {  // NOLINT(bugprone-empty-catch): a GPU that failed has no more to tell.
  }
}

void Stepper::check_layout() const {
  require<StepError>(
      knows_layout, "The parameters' names, groups, shapes, dtypes or device have ",
      "changed since the ranks compared them. Build the optimizer after such changes ",
      "(in C++, or call distribute again on all ranks).");
}

void Stepper::release_state() {
  backend->release_work();
  if (is_external(options.rule)) bench.tools().finish();
}

void Stepper::distribute(const Parallel& parallel, std::vector<Placement> placements) {
  wait();
  if (parallel.group) {  // Whatever the stage, on which the ranks may not agree.
    together(*parallel.group, [&] {
      check_finished();
      require(team.shards() == nullptr || !team.shards()->rounds().holds_gradients(),
              "At ZeRO stage 2, the parameters cannot change between backward and the step, ",
              "since the gradients sent so far would be lost.");
    });
  }
  Team next(parallel, std::move(placements), parameters, options, scaling, bench.stream());
  const auto entries = parameters.entries();
  const auto is_new = [&](std::size_t i) { return !broadcast_.contains(entries[i].name); };
  if (const auto pools = next.pools(); parallel.broadcast_weights && !pools.empty()) {
    for (const Pool* pool : pools) {
      zero::broadcast_weights(*pool, entries, is_new, parallel.zero.bucket_bytes, bench.tools(),
                              threads_for(0));
    }
    for (const Entry& entry : entries) broadcast_.insert(entry.name);
  }
  journal.fetch_all(context());
  if (team.shards() != nullptr) backend->release_work();  // It reads the old means.
  lag_ = std::ranges::max(gather_values(next.group(), backend->lag()));
  team = std::move(next);
  outline_ = parameters.outline();
  groups_ = parameters.hyperparameters().size();
  knows_layout = true;
  team.assign(parameters);
  watch.forget();
  log.join(team, parameters);
}

void Stepper::regroup(std::vector<Group> groups,
                      std::span<const std::optional<std::size_t>> previous) {
  check_finished();
  Parameters next(std::move(groups), options);
  next.inherit(parameters, previous);
  wait();
  sent.clear();
  journal.fetch_all(context());
  release_state();
  if (next.device() != parameters.device()) {
    auto moved = make_backend(next.device(), options);
    journal.flush_log(context());
    moved->set_control(backend->control());
    moved->set_history(backend->history());
    backend = std::move(moved);
    bench = Workbench(next.device(), options.allocator);
  }
  if (next.outline() != parameters.outline()) watch.forget();
  parameters = std::move(next);
  knows_layout = team.layout() == nullptr || parameters.outline() == outline_;
  if (knows_layout) team.assign(parameters);
  edits.factors.clear();
  for (std::size_t i = 0; i < parameters.entries().size(); ++i) changed(i);
  if (parameters.any_float16()) scaling.notice_float16();
}

}  // namespace halfstep
