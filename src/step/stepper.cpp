#include "step/stepper.h"

#include <algorithm>
#include <limits>
#include <utility>

#include "backend/cpu/threads.h"
#include "comm/device_link.h"
#include "core/stopwatch.h"
#include "step/external.h"
#include "step/options.h"
#include "step/state.h"

namespace halfstep {
namespace {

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

/// Calls `work` when the result goes out of scope.
std::shared_ptr<void> on_exit(std::function<void()> work) {
  return {nullptr, [work = std::move(work)](void* /*nothing*/) { work(); }};
}

}  // namespace

int threads_for(int asked) { return asked > 0 ? asked : cpu::step_threads(0); }

Journal::Context Stepper::context() {
  // A step with an external rule has waited for its decision anyway.
  const int lag = is_external(options.rule) ? 0 : larger(lag_, backend->lag());
  return {*backend, parameters, scaling, options, team, watch, log, bench, lag};
}

void Stepper::check_finished() const {
  require<StepError>(pending.empty(), "The last step's update is under way: call finish_step.");
}

void Stepper::wait() const {
  if (team.shards() != nullptr) team.shards()->gatherer().wait_for_all();
}

void Stepper::drop_sent() {
  if (shards() == nullptr) return;
  for (const std::size_t parameter : shards()->rounds().take_sent()) {
    parameters.clear_gradient(parameter);
    sent.insert(parameter);
  }
}

void Stepper::changed(std::size_t parameter) {
  if (shards() != nullptr) shards()->rounds().changed(parameter);
  if (team.averager().active()) team.averager().changed(parameter);
}

CommonFactor Stepper::average(int threads, StandIns& stand_ins, std::optional<Failure>& failure) {
  std::vector<double> agreed;
  if (!team.alone()) {
    const auto sent_are_dropped = on_exit([this] { drop_sent(); });
    agreed = Meeting(team, parameters, bench, edits, stand_ins, failure, threads).for_step();
    team.averager().reset();  // The caller may now write to the gradients without a word.
  }
  CommonFactor common;
  attempt(failure, [&] {
    common =
        unify_factors(team.alone() ? edits.factors : agreed, parameters, stand_ins, bench, threads);
  });
  return common;
}

void Stepper::ask(int threads, const std::function<void(Meeting&)>& question) {
  check_layout();
  wait();
  std::optional<Failure> failure;
  StandIns stand_ins(parameters);
  const auto sent_are_dropped = on_exit([this] { drop_sent(); });
  Meeting meeting(team, parameters, bench, edits, stand_ins, failure, threads_for(threads));
  question(meeting);
}

void Stepper::prepare(const StepOptions& step) {
  Stopwatch clock;
  validate(step);
  check_finished();
  log.open();
  require<StepError>(
      !is_external(options.rule) || !backend->capturing(), "A wrapped optimizer's ",
      "step cannot be captured in a CUDA graph, since the host must see the decision.");
  if (parameters.device().type == DeviceType::cpu) parameters.read_lr_sources();
  scaling.apply(*backend);
  bool any_gradient = false;
  std::vector<std::size_t> stateless;
  for (std::size_t i = 0; i < parameters.entries().size(); ++i) {
    const Entry& entry = parameters.entries()[i];
    any_gradient = any_gradient || entry.gradient;
    if (!(entry.gradient || entry.stepped()) || !lacks_state(entry)) continue;
    if (entry.state) backend->release_work();  // Its step count may be replaced.
    stateless.push_back(i);
  }
  // Among several ranks, one that scaled the loss is enough, and the decision finds out.
  if (step.outer_scale) {
    scaling.check_rests();
  } else if (any_gradient && team.alone()) {
    scaling.check_loss_was_scaled();
  }
  if (parameters.needs_plan()) check_steppable(parameters);
  allocate_state(parameters, stateless, *backend, Paging::now, threads_for(step.threads));
  plan.refresh(parameters);
  prepare_seconds_ += clock.lap();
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
  work.header.loss_was_scaled = step.outer_scale || scaling.accounted_for();
  work.header.overflowed = step.overflowed;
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
      .clip_per_group = options.clip_per_group,
      .outer_scale = step.outer_scale.value_or(0),
      .skips_spikes = options.skip_spikes.has_value(),
      .guard = options.skip_spikes.value_or(SpikeGuard{})};
  work.header.max_norm = work.settings.max_norm;
  return work;
}

math::Depth Stepper::survey_depth(const StepOptions& step) {
  if (backend->capturing()) return math::Depth::none;  // Every replay would repeat it.
  log.count_call();
  const bool scaled = step.outer_scale || scaling.scales();
  const bool watched = watch.wants_survey(parameters, options, scaled);
  if (log.tensors_due()) return math::Depth::weights;
  return watched ? math::Depth::gradients : math::Depth::none;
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
  Journal::Notes notes;
  CommonFactor factor;
  if (team.alone()) {
    if (failure) failure->raise();
    get_ready();
    if (!edits.factors.empty()) factor = average(threads, stand_ins, failure);
    if (failure) failure->raise();
    if (!stand_ins.empty()) get_ready();
  } else {
    attempt(failure, get_ready);
    Stopwatch clock;
    wait();
    factor = average(threads, stand_ins, failure);
    // On a GPU this waits for the means, which the step may read from another stream.
    if (shards() != nullptr) notes.sent = shards()->rounds().reducer().faults();
    team.vet_replicas(parameters, bench, threads, factor.value, failure.has_value());
    prepare_seconds_ += clock.lap();
    if (!stand_ins.empty() || shards() != nullptr) attempt(failure, get_ready);
  }

  Work job = work(step, threads, failure.has_value());
  job.header.factor = factor.value;
  job.header.clipped_by = edits.clipped_by;
  job.header.overflowed = job.header.overflowed || factor.not_a_number;
  job.survey = survey_depth(step);
  const Slots slots = backend->measure(job);
  if (team.alone()) {
    team.group().all_gather(slots);
  } else {
    all_gather_on(team.group(), slots, [&]() -> Tools& { return bench.tools(); });
  }
  backend->decide(job);
  backend->update(job);
  const bool external = is_external(options.rule) && !backend->capturing();
  const auto verdict =
      backend->lag() == 0 || external ? backend->record(0).decision.verdict : math::Verdict::update;
  if (job.survey == math::Depth::weights) {
    const void* surveys =
        failure || verdict == math::Verdict::refused ? nullptr : backend->surveys();
    auto lines = log.collect_tensors(team, parameters, surveys, backend->state_device(), bench);
    if (lines) notes.lines.push_back(std::move(lines));
  }
  if (external && verdict == math::Verdict::update) {
    Stopwatch clock;
    pending = hand_over(parameters, backend->record(0).groups, bench.tools(), threads);
    if (!stand_ins.empty()) bench.tools().finish();
    notes.update_seconds = clock.lap();
  }
  if (!stand_ins.empty()) backend->release_work();

  // After a refusal the gradients may be tried again, and still carry their scale.
  if (verdict != math::Verdict::refused) {
    scaling.end_step();
    edits.passes = 0;
    edits.asked = false;
  }
  if (shards() != nullptr && verdict != math::Verdict::refused) {
    Stopwatch clock;
    shards()->rounds().reset(threads);
    if (verdict == math::Verdict::update && !external) {
      std::vector<std::size_t> sharded;
      for (std::size_t i = 0; i < parameters.entries().size(); ++i) {
        if (parameters.at(i).shard && parameters.at(i).stepped()) sharded.push_back(i);
      }
      shards()->gatherer().start(parameters.entries(), sharded, threads);
    }
    notes.update_seconds += clock.lap();
  }
  notes.prepare_seconds = std::exchange(prepare_seconds_, 0);
  if (backend->capturing()) return;
  notes.threads = backend->state_device().type == DeviceType::cpu ? threads : 0;
  notes.failure = std::move(failure);
  journal.add_step(context(), std::move(notes));
}

void Stepper::finish_step(int threads) {
  threads = threads_for(threads);
  auto updated = std::exchange(pending, {});
  if (updated.empty()) return;
  take_back(parameters, updated, bench.tools(), threads);
  if (shards() == nullptr) return;
  std::erase_if(updated, [&](std::size_t i) { return !parameters.at(i).shard; });
  shards()->gatherer().start(parameters.entries(), updated, threads);
}

void Stepper::with_averages(int threads, const std::function<void()>& check,
                            const std::function<void(int, double)>& use) {
  threads = threads_for(threads);
  std::optional<Failure> failure;
  attempt(failure, [&] {
    check_layout();
    check();
  });
  StandIns stand_ins(parameters);
  // No other collective may come first, since under ZeRO this rank may have passes to catch up on.
  const CommonFactor factor = average(threads, stand_ins, failure);
  agree(team.group(), failure);  // On all ranks, since some may have no data group.
  team.vet_replicas(parameters, bench, threads, factor.value, false);
  use(threads, factor.not_a_number ? std::numeric_limits<double>::quiet_NaN() : factor.value);
}

}  // namespace halfstep
