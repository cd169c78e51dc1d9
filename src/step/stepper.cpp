#include "step/stepper.h"

#include <algorithm>
#include <limits>
#include <utility>

#include "backend/cpu/threads.h"
#include "comm/device_link.h"
#include "core/stopwatch.h"
#include "step/options.h"
#include "step/state.h"

namespace halfstep {
namespace {

int threads_for(int asked) { return asked > 0 ? asked : cpu::step_threads(0); }

/// Runs `work` unless there is a failure already, and keeps its error for the other ranks.
void attempt(std::optional<Failure>& failure, const std::function<void()>& work) {
  try {
    if (!failure) work();
  } catch (const Error& error) {
    failure.emplace(error);
  } catch (const std::bad_alloc&) {
    failure.emplace(StepError("There is no memory for the optimizer's state."));
  }
}

}  // namespace

Stepper::Stepper(std::vector<Group> groups, Options given)
    : options(std::move(given)),
      parameters(std::move(groups)),
      backend(make_backend(parameters.device(), options)),
      bench(parameters.device(), options.allocator),
      scaling(options.loss_scale) {
  if (parameters.any_float16()) scaling.notice_float16();
  scaling.apply(*backend);
}

void Stepper::check_layout() const {
  require<StepError>(
      knows_layout, "The parameters' names, groups, shapes, dtypes or device have ",
      "changed since the ranks compared them. Build the optimizer after such changes ",
      "(in C++, or call distribute again on all ranks).");
}

void Stepper::distribute(const Parallel& parallel, std::vector<Placement> placements) {
  Team next(parallel, std::move(placements), parameters, options, scaling);
  lag_ = std::ranges::max(gather_values(next.group(), backend->lag()));
  team = std::move(next);
  outline_ = parameters.outline();
  groups_ = parameters.hyperparameters().size();
  knows_layout = true;
  parameters.set_counted([this](std::size_t i) { return team.owns(i); });
}

void Stepper::prepare(const StepOptions& step) {
  Stopwatch watch;
  validate(step);
  if (parameters.device().type == DeviceType::cpu) parameters.read_lr_sources();
  scaling.apply(*backend);
  bool any_gradient = false;
  std::vector<std::size_t> stateless;
  for (std::size_t i = 0; i < parameters.entries().size(); ++i) {
    const Entry& entry = parameters.entries()[i];
    any_gradient = any_gradient || entry.gradient;
    if (entry.gradient && !entry.state) stateless.push_back(i);
  }
  // Among several ranks, one that scaled the loss is enough, and the decision finds out.
  if (any_gradient && team.alone()) scaling.check_loss_was_scaled();
  if (parameters.needs_plan()) check_steppable(parameters);
  allocate_state(parameters, stateless, *backend, Paging::now, threads_for(step.threads));
  plan.refresh(parameters);
  prepare_seconds_ += watch.lap();
}

Work Stepper::work(const StepOptions& step, int threads, bool failed) const {
  Work work = plan.work();
  if (failed) {
    work = {};
    work.revision = std::numeric_limits<u64>::max();
    work.header.refusal = math::Refusal::failed;
  } else {
    work.lr_sources = parameters.lr_sources();
  }
  work.header.loss_was_scaled = scaling.accounted_for();
  work.hyperparameters = parameters.hyperparameters();
  work.threads = threads;
  work.settings = {
      .max_norm = options.max_grad_norm.value_or(math::kInfinity),
      .norm_type = options.norm_type,
      .grad_multiplier = step.grad_multiplier,
      .max_skipped_steps = options.max_skipped_steps.value_or(std::numeric_limits<i64>::max()),
      .groups = static_cast<i32>(work.hyperparameters.size()),
      .ranks = team.group().size(),
      .rank = team.group().rank(),
      .clip_per_group = options.clip_per_group};
  return work;
}

void Stepper::step(const StepOptions& step, std::optional<Failure> failure) {
  // With other groups, this rank's slot would not even have the size that the others expect.
  if (parameters.hyperparameters().size() != groups_) check_layout();
  int threads = 1;
  const auto get_ready = [&] {
    check_layout();
    prepare(step);
    threads = threads_for(step.threads);
  };
  StandIns stand_ins(parameters);
  if (team.alone()) {
    if (failure) failure->raise();
    get_ready();
  } else {
    attempt(failure, get_ready);
    Stopwatch watch;
    team.averager().average(parameters, bench, threads, stand_ins, failure);
    team.vet_replicas(parameters, bench, threads, failure.has_value());
    prepare_seconds_ += watch.lap();
    if (!stand_ins.empty()) attempt(failure, get_ready);
  }

  const Work job = work(step, threads, failure.has_value());
  const Slots slots = backend->measure(job);
  if (team.alone()) {
    team.group().all_gather(slots);
  } else {
    all_gather_on(team.group(), slots, [&]() -> Tools& { return bench.tools(); });
  }
  backend->decide(job);
  backend->update(job);
  if (!stand_ins.empty()) backend->release_work();

  // After a refusal the gradients may be tried again, and still carry their scale.
  const bool refused =
      backend->lag() == 0 && backend->record(0).decision.verdict == math::Verdict::refused;
  if (!refused) scaling.end_step();
  const double seconds = std::exchange(prepare_seconds_, 0);
  if (backend->capturing()) return;
  const bool on_host = backend->state_device().type == DeviceType::cpu;
  journal.add_step(context(), seconds, on_host ? threads : 0, std::move(failure));
}

void Stepper::regroup(std::vector<Group> groups,
                      std::span<const std::optional<std::size_t>> previous) {
  Parameters next(std::move(groups));
  next.inherit(parameters, previous);
  journal.fetch_all(context());
  backend->release_work();
  if (next.device() != parameters.device()) {
    auto moved = make_backend(next.device(), options);
    moved->set_control(backend->control());
    backend = std::move(moved);
    bench = Workbench(next.device(), options.allocator);
  }
  parameters = std::move(next);
  knows_layout = team.layout() == nullptr || parameters.outline() == outline_;
  if (knows_layout) parameters.set_counted([this](std::size_t i) { return team.owns(i); });
  if (parameters.any_float16()) scaling.notice_float16();
}

void Stepper::with_averages(int threads, const std::function<void()>& check,
                            const std::function<void(int)>& use) {
  together(team.group(), [&] {
    check_layout();
    threads = threads_for(threads);
    check();
  });
  StandIns stand_ins(parameters);
  if (team.averager().active()) {
    std::optional<Failure> failure;
    team.averager().average(parameters, bench, threads, stand_ins, failure);
    agree(team.group(), failure);
  }
  team.vet_replicas(parameters, bench, threads, false);
  use(threads);
}

}  // namespace halfstep
