// The Optimizer, which connects the otherwise independent parts of a step.
#include <halfstep/optimizer.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>
#include <utility>

#include "core/float_mode.h"
#include "core/stopwatch.h"
#include "core/text.h"
#include "step/gradient_exchange.h"
#include "step/monitor.h"
#include "step/norms.h"
#include "step/offloading.h"
#include "step/options.h"
#include "step/plan.h"
#include "step/sleep.h"
#include "step/state_view.h"
#include "step/update.h"

namespace halfstep {

struct Optimizer::Impl {
  Impl(std::vector<Group> groups, Options given)
      : options(std::move(given)),
        parameters(std::move(groups), options),
        device(parameters.device(), options.allocator, options.offload, options.norm_type),
        scaling(options.loss_scale),
        update(options, parameters, parallel, device),
        monitor(make_monitor(options, parameters, parallel, device)) {
    if (parameters.any_float16()) scaling.notice_float16();
    scaling.apply(backend());
  }
  Impl(const Impl&) = delete;
  Impl& operator=(const Impl&) = delete;

  ~Impl() {
    options.log = nullptr;  // The callback's owner may be partly destroyed.
    device.wait();
    try {
      monitor->flush_log();
    } catch (...) {  // NOLINT(bugprone-empty-catch): a GPU that failed has no more to tell.
    }
  }

  /// With a `failure`, this rank only takes part so that all ranks throw it.
  void step(const StepOptions& given, std::optional<Failure> failure) {
    // If the group count changed, the totals would not have the size that other ranks expect.
    if (parameters.groups().size() != parallel.groups()) parallel.check_layout();
    StandIns stand_ins(parameters);
    const SyncScope scope{parameters, device, stand_ins, threads_for(given.threads)};
    StepNotes notes{.failure = std::move(failure)};
    Stopwatch clock;

    attempt(notes.failure, [&] { prepare(given); });
    const CommonFactor factor = sync(scope, notes);
    const Work work = work_for(given, factor, scope.threads, notes.failure.has_value());
    notes.prepare_seconds = clock.lap();

    const Slots totals = backend().measure(work);
    parallel.combine(totals, device);
    backend().decide(work);
    const math::Verdict verdict = update.run(work);
    const bool refused = verdict == math::Verdict::refused;
    if (verdict == math::Verdict::non_finite) parallel.sync().trace_faults(notes.sent_faults);
    if (work.stats == math::StatsDepth::weights) monitor->collect_stats(!refused && !notes.failure);
    if (!stand_ins.empty()) device.release_work();

    clock.lap();
    if (!refused) use_up_gradients(scope.threads);  // A refused step may be retried.
    if (verdict == math::Verdict::update) update.gather(work);
    notes.update_seconds = clock.lap();

    notes.threads = backend().state_device().type == DeviceType::cpu ? scope.threads : 0;
    notes.show_scale = scaling.viewer();
    if (!backend().capturing()) monitor->record(std::move(notes));
    if (auto* offload = device.offload()) offload->raise_failure();
  }

  /// Validates the step, and allocates its state and plan. Not collective.
  void prepare(const StepOptions& given) {
    validate(given);
    update.check_finished();
    monitor->open_log();
    check_intact();
    require<StepError>(!(device.offload() || device.sleeper()) || !backend().capturing(),
                       "A step with offload, or one that wakes the optimizer, cannot be captured ",
                       "in a CUDA graph, since the host takes part in it.");
    wake_up(parameters, device);
    require<StepError>(
        !parameters.needs_verdict() || !backend().capturing(), "The step of ",
        parameters.all_fused() ? "Muon or a schedule-free rule" : "a wrapped optimizer",
        " cannot be captured in a CUDA graph, since the host must see the decision.");
    if (parameters.device().type == DeviceType::cpu || host_gradients() != nullptr)
      parameters.read_lr_sources(device.ops());
    scaling.apply(backend());
    // Among several ranks, one that scaled the loss is enough, and the decision finds out.
    const auto has_gradient = [](const Entry& entry) { return entry.gradient.has_value(); };
    if (given.outer_scale) {
      scaling.check_rests();
    } else if (parallel.alone() && std::ranges::any_of(parameters.entries(), has_gradient)) {
      scaling.check_loss_was_scaled();
    }
    make_plan(threads_for(given.threads));
    if (given.on_prepared) given.on_prepared();
  }

  /// Gives every parameter with a gradient its state, and brings the back end's tables up to date.
  void make_plan(int threads) {
    if (!parameters.needs_plan()) return plan.refresh(parameters);
    std::vector<std::size_t> stateless;
    for (std::size_t i = 0; i < parameters.entries().size(); ++i) {
      const Entry& entry = parameters.entries()[i];
      if (!(entry.gradient || entry.stepped()) || !lacks_state(entry)) continue;
      if (entry.state) backend().release_work();  // The step count may be replaced.
      stateless.push_back(i);
    }
    check_steppable(parameters);
    allocate_state(parameters, stateless, backend(), Paging::now, threads);
    if (options.ema) {
      std::vector<std::size_t> all(parameters.entries().size());
      std::iota(all.begin(), all.end(), 0);
      start_averages(all, threads);
    }
    plan.refresh(parameters);
  }

  void start_averages(Indices indices, int threads) {
    const auto lacks = [&](std::size_t index) {
      const auto& state = parameters.at(index).state;
      return state && !state->average;
    };
    if (!options.ema || std::ranges::none_of(indices, lacks)) return;
    wait();
    halfstep::start_averages(parameters, indices, device.state_backend(), threads);
  }

  /// Collective. Averages the gradients, and returns the factor that they still lack.
  CommonFactor sync(const SyncScope& scope, StepNotes& notes) {
    wait();
    const CommonFactor factor = average(scope, notes.failure);
    // On a GPU this waits for the means, which the step may read from another stream.
    notes.sent_faults = parallel.sync().sent_faults();
    replicas.validate(parallel, scope, factor.value, notes.failure.has_value());
    // Only now is it known which gradients the other ranks have.
    if (parameters.needs_plan()) attempt(notes.failure, [&] { make_plan(scope.threads); });
    if (!parameters.all_fused()) attempt(notes.failure, [&] { update.prepare(); });
    if (auto* offload = device.offload())
      attempt(notes.failure, [&] { offload->prepare(plan.work(), scope.threads); });
    if (parallel.alone() ? parameters.any_matrices() : parallel.has_matrices()) {
      update.matrices().assign_owners(notes.failure.has_value());
      attempt(notes.failure, [&] { update.matrices().prepare(scope.threads); });
    }
    return factor;
  }

  CommonFactor average(const SyncScope& scope, std::optional<Failure>& failure) {
    const auto agreed = parallel.alone()
                            ? std::vector<double>()
                            : GradientExchange(parallel, scope, edits, failure).for_step();
    CommonFactor common;
    const std::vector<double>& factors = parallel.alone() ? edits.factors : agreed;
    attempt(failure, [&] { common = unify_factors(factors, scope); });
    return common;
  }

  /// Runs `work` unless there is a failure already. With several ranks, an error is stored so that
  /// all ranks can throw it. A single rank throws at once.
  template <class Call>
  void attempt(std::optional<Failure>& failure, const Call& work) const {
    try {
      if (!failure) {
        parallel.check_layout();
        work();
      }
    } catch (const Error& error) {
      if (parallel.alone()) throw;
      failure.emplace(error);
    } catch (const std::bad_alloc&) {
      if (parallel.alone()) throw;
      failure.emplace(StepError("There is no memory for the optimizer's state."));
    }
    if (failure && parallel.alone()) failure->raise();
  }

  Work work_for(const StepOptions& given, CommonFactor factor, int threads, bool failed) {
    Work work = failed ? Work{} : plan.work();
    if (failed) {
      work.revision = std::numeric_limits<u64>::max();
      work.header.refusal = math::Refusal::failed;
    } else {
      work.lr_sources = parameters.lr_sources();
      work.measured = parallel.sync().measured(parameters.entries());
    }
    work.group_settings = parameters.settings();
    work.threads = threads;
    work.settings = {
        .max_norm = options.max_grad_norm.value_or(math::kInfinity),
        .norm_type = options.norm_type,
        .grad_multiplier = given.grad_multiplier,
        .max_skipped_steps = options.max_skipped_steps.value_or(std::numeric_limits<i64>::max()),
        .groups = static_cast<i32>(work.group_settings.size()),
        .ranks = parallel.group().size(),
        .rank = parallel.group().rank(),
        .clip_per_group = options.clip_per_group,
        .outer_scale = given.outer_scale.value_or(0),
        .skips_spikes = options.skip_spikes.has_value(),
        .guard = options.skip_spikes.value_or(SpikeGuard{}),
        .averages = options.ema.has_value(),
        .ema = options.ema.value_or(Ema{})};
    work.header.loss_was_scaled = given.outer_scale || scaling.accounted_for();
    work.header.overflowed = given.overflowed || factor.not_a_number;
    work.header.max_norm = work.settings.max_norm;
    work.header.factor = factor.value;
    work.header.clipped_by = edits.clipped_by;
    // Every replay of a graph would repeat the pass that takes the stats.
    if (!backend().capturing())
      work.stats = monitor->stats_depth(given.outer_scale || scaling.scales());
    return work;
  }

  void use_up_gradients(int threads) {
    scaling.end_step();
    edits.passes = 0;
    edits.asked = false;
    edits.reads.end_step();
    parallel.sync().end_step(threads);
  }

  /// Collective. Calls `check` locally, and then `use` while the gradients are averaged. `use` gets
  /// the scope, and the factor that the gradients still lack.
  template <class Check, class Use>
  auto with_means(int threads, const Check& check, const Use& use) {
    StandIns stand_ins(parameters);
    const SyncScope scope{parameters, device, stand_ins, threads_for(threads)};
    std::optional<Failure> failure;
    attempt(failure, check);
    // This must be the first collective: under ZeRO this rank may have passes to catch up on.
    const CommonFactor factor = average(scope, failure);
    agree(parallel.group(), failure);  // On all ranks: some have no data-parallel group.
    replicas.validate(parallel, scope, factor.value, false);
    return use(scope, factor.not_a_number ? std::nan("") : factor.value);
  }

  void edit_sent(std::size_t parameter, std::optional<double> factor) {
    if (parameters.at(parameter).shard || !parallel.sync().sharding().is_sharded())
      parallel.sync().edit_sent(parameters, parameter, factor);
  }

  /// Runs a query about the mean gradients over the data-parallel groups.
  template <class Question>
  auto ask(int threads, const Question& question) {
    parallel.check_layout();
    wait();
    StandIns stand_ins(parameters);
    std::optional<Failure> failure;
    GradientExchange exchange(parallel, {parameters, device, stand_ins, threads_for(threads)},
                              edits, failure);
    return question(exchange);
  }

  void distribute(const Parallel& given, std::vector<Placement> placements) {
    wait();
    if (given.group) {  // At any ZeRO stage, since the ranks may disagree on it.
      raise_on_all_ranks(*given.group, [&] {
        update.check_finished();
        require(!parallel.last_sync().holds_gradients(),
                "At ZeRO stage 2, the parameters cannot change between backward and the step, ",
                "since the gradients sent so far would be lost.");
      });
    }
    ParallelContext next(given, std::move(placements), parameters, options, scaling, device);
    next.broadcast_weights(given, parallel, parameters.entries(), device);
    monitor->fetch_all();
    if (parallel.last_sync().sharding().is_sharded())
      backend().release_work();  // Queued work reads the means.
    if (parameters.any_matrices()) device.release_work();
    update.matrices().forget();
    parallel = std::move(next);
    parallel.assign(parameters);
    replicas = {};
    monitor->follow_parameters(true);
  }

  void regroup(std::vector<Group> groups, std::span<const std::optional<std::size_t>> previous) {
    update.check_finished();
    Parameters next(std::move(groups), options);
    next.inherit(parameters, previous);
    parallel.wait();
    parallel.sync().take_sent(parameters);
    monitor->fetch_all();
    device.release_work();
    update.matrices().forget();
    if (next.device() != parameters.device()) {
      check_intact();
      DeviceContext moved(next.device(), options.allocator, options.offload, options.norm_type);
      moved.backend().set_control(backend().control());
      moved.backend().set_history(backend().history());
      monitor->flush_log();
      device = std::move(moved);
    }
    if (next.outline() != parameters.outline()) monitor->follow_parameters(false);
    parameters = std::move(next);
    parallel.assign(parameters);
    edits.factors.clear();
    for (std::size_t i = 0; i < parameters.entries().size(); ++i)
      parallel.sync().gradient_changed(i);
    if (parameters.any_float16()) scaling.notice_float16();
  }

  /// Waits until no other rank and no other thread writes to the weights or the state.
  void wait() {
    parallel.wait();
    device.wait();
  }

  void check_intact() {
    device.for_each_offload([](offload::OffloadBackend& one) { one.check_intact(); });
  }

  Backend& backend() { return device.backend(); }
  offload::HostGradients* host_gradients() {
    return device.offload() != nullptr ? device.offload()->host_gradients() : nullptr;
  }

  Options options;
  Parameters parameters;
  DeviceContext device;
  LossScaling scaling;
  ParallelContext parallel;
  ReplicaValidator replicas;
  GradientEdits edits;
  Plan plan;
  Update update;
  std::unique_ptr<Monitor> monitor;
};

StateView::StateView(Optimizer& optimizer)
    : parameters_(optimizer.impl_->parameters),
      parallel_(optimizer.impl_->parallel),
      device_(optimizer.impl_->device),
      averages_(optimizer.impl_->options.ema.has_value()) {}

Optimizer::Optimizer(std::vector<Group> groups, Options options) {
  validate(options);
  impl_ = std::make_unique<Impl>(std::move(groups), std::move(options));
}

Optimizer::Optimizer(Optimizer&&) noexcept = default;
Optimizer& Optimizer::operator=(Optimizer&&) noexcept = default;
Optimizer::~Optimizer() = default;

// Taking a step.

double Optimizer::begin_backward() {
  impl_->scaling.begin_backward(impl_->backend());
  return impl_->backend().control().loss_scale;
}

std::optional<Tensor> Optimizer::begin_backward_on_device() {
  impl_->scaling.begin_backward(impl_->backend());
  return impl_->scaling.scales() ? std::optional(loss_scale_on_device()) : std::nullopt;
}

void Optimizer::expect_float16() { impl_->scaling.start_now(impl_->backend()); }

void Optimizer::set_stream(void* stream) {
  impl_->device.set_stream(stream);
  if (!impl_->parameters.all_fused()) impl_->device.ops().join();  // Ops may still write weights.
  impl_->parallel.last_sync().set_stream(stream);
}

void Optimizer::set_gradient(std::size_t parameter, const TensorView& gradient) {
  require<StepError>(
      gradient.device == device() || gradient.device != Device{} || !is_averaged(parameter),
      "The gradient of '", this->parameter(parameter).name,
      "' is on the host, and the ranks average it on ", device(), ".");
  impl_->parameters.set_gradient(parameter, gradient);
  impl_->parallel.sync().gradient_changed(parameter);
}

bool Optimizer::move_gradient(std::size_t parameter, void* data) {
  const bool moved = impl_->parameters.move_gradient(parameter, data);
  impl_->parallel.sync().gradient_changed(parameter);
  return moved;
}

void Optimizer::clear_gradient(std::size_t parameter) {
  impl_->parameters.clear_gradient(parameter);
  impl_->parallel.sync().gradient_changed(parameter);
}

void Optimizer::set_gradient_factors(std::vector<double> factors, double clipped_by) {
  require(factors.empty() || factors.size() == size(), "There are ", factors.size(),
          " factors for ", size(), " parameters.");
  require(clipped_by > 0 && clipped_by <= 1, "clipped_by must be over 0 and at most 1, not ",
          clipped_by, ".");
  impl_->edits.factors = std::move(factors);
  impl_->edits.clipped_by = clipped_by;
}

const std::vector<double>& Optimizer::gradient_factors() const { return impl_->edits.factors; }

void Optimizer::set_weight(std::size_t parameter, const TensorView& weight) {
  if (weight != this->parameter(parameter).weight) wait(parameter);
  impl_->parameters.set_weight(parameter, weight);
}

void Optimizer::prepare(const StepOptions& options) { impl_->prepare(options); }
void Optimizer::step(const StepOptions& options) { impl_->step(options, std::nullopt); }
const std::vector<std::size_t>& Optimizer::pending() const { return impl_->update.pending(); }
void Optimizer::finish_step(int threads) { impl_->update.finish(threads_for(threads)); }
std::optional<Report> Optimizer::report() {
  return impl_->monitor->report(impl_->scaling.viewer());
}

// The run log.

void Optimizer::open_log() { impl_->monitor->open_log(); }
void Optimizer::log(const std::vector<LogValue>& values) { impl_->monitor->log(values); }
void Optimizer::log_replicas(const std::vector<Mismatch>& mismatches) {
  impl_->monitor->log_replicas(mismatches);
}
void Optimizer::log_stragglers(const StragglerReport& report) {
  impl_->monitor->log_stragglers(report);
}
void Optimizer::flush_log() { impl_->monitor->flush_log(); }

// Several ranks.

void Optimizer::distribute(const Parallel& parallel, std::vector<Placement> placements) {
  impl_->distribute(parallel, std::move(placements));
}

bool Optimizer::knows_layout() const { return impl_->parallel.knows_layout(); }
void Optimizer::abort_step(const Error& error) { impl_->step({}, Failure(error)); }

std::vector<std::optional<double>> Optimizer::grad_norms(int threads) {
  Impl& s = *impl_;
  const auto check = [&] { check_steppable(s.parameters); };
  auto norms = s.with_means(threads, check, [&](const SyncScope& scope, double factor) {
    return norm_of_each(s.parallel, scope, s.options.norm_type, factor);
  });
  const double scale = loss_scale();
  for (auto& norm : norms) {
    if (norm) *norm /= scale;
  }
  return norms;
}

double Optimizer::clip_gradients(double max_norm, double norm_type, int threads,
                                 std::span<const std::optional<double>> known) {
  Impl& s = *impl_;
  const auto check = [&] {
    require(max_norm >= 0, "max_norm must be at least 0, not ", max_norm, ".");
    validate(Options{.norm_type = norm_type});
    require(!s.parallel.sync().sharding().is_sharded(), "Under ZeRO no rank has the averaged ",
            "gradients to clip. Give the optimizer a max_grad_norm.");
    require(s.edits.factors.empty(), "Gradients with factors cannot be clipped in place.");
    check_writable(s.parameters.entries());
  };
  const double norm = s.with_means(threads, check, [&](const SyncScope& scope, double /*factor*/) {
    return norm_of_all(s.parallel, scope, norm_type, max_norm, known);
  });
  // As in torch, a NaN norm makes all gradients NaN. An infinite max_norm leaves them unchanged.
  const double factor = max_norm / (norm + 1e-6);
  if (!std::isinf(max_norm) && !(factor >= 1)) {
    scale_gradients(s.parameters.entries(), s.device, factor, threads_for(threads));
  }
  return norm;
}

// Queries about the mean gradients.

bool Optimizer::is_averaged(std::size_t parameter) const {
  return std::ranges::any_of(impl_->parallel.last_sync().data_groups(), [&](const DataGroup& one) {
    return std::ranges::binary_search(one.parameters, parameter);
  });
}

std::vector<std::optional<double>> Optimizer::mean_norms(double norm_type, int threads) {
  validate(Options{.norm_type = norm_type});
  return impl_->ask(threads, [&](GradientExchange& exchange) { return exchange.norms(norm_type); });
}

std::optional<Tensor> Optimizer::mean_gradient(std::size_t parameter, bool to_edit, int threads) {
  require(is_averaged(parameter), "No data group averages parameter ", parameter, ".");
  return impl_->ask(threads,
                    [&](GradientExchange& exchange) { return exchange.mean(parameter, to_edit); });
}

void Optimizer::note_gradient_replaced(std::size_t parameter) {
  impl_->edit_sent(parameter, std::nullopt);
  impl_->edits.reads.note_replaced(parameter);
}

void Optimizer::wait_for_others() {
  impl_->ask(0, [](GradientExchange& exchange) { exchange.wait_for_others(); });
}

// ZeRO.

void Optimizer::gradient_ready(std::size_t parameter, const TensorView& gradient, int threads) {
  lend_gradient(parameter, {gradient, nullptr}, threads);
}

void Optimizer::lend_gradient(std::size_t parameter, const Tensor& gradient, int threads) {
  set_gradient(parameter, gradient);
  impl_->parallel.sync().gradient_ready(impl_->parameters, parameter, gradient.owner,
                                        threads_for(threads));
}

std::vector<std::size_t> Optimizer::end_backward(int threads,
                                                 std::span<const std::size_t> missing) {
  ++impl_->edits.passes;
  impl_->edits.reads.note_pass();
  return impl_->parallel.sync().end_backward(impl_->parameters, missing, threads_for(threads));
}

std::vector<std::size_t> Optimizer::take_sent_gradients() {
  return impl_->parallel.sync().take_sent(impl_->parameters);
}

bool Optimizer::holds_gradients() const { return impl_->parallel.last_sync().holds_gradients(); }

void Optimizer::discard_gradients() {
  for (std::size_t i = 0; i < size(); ++i) edit_sent_gradient(i, std::nullopt);
  impl_->edits.reads.note_discard();
}

void Optimizer::edit_sent_gradient(std::size_t parameter, std::optional<double> factor) {
  impl_->edit_sent(parameter, factor);
  if (!factor) impl_->edits.reads.note_cleared(parameter);
}

void Optimizer::wait(std::optional<std::size_t> parameter) {
  if (!parameter) impl_->parallel.wait();
  if (parameter && shard(*parameter)) impl_->parallel.sync().sharding().wait(parameter);
  impl_->device.wait(parameter);
  if (auto* offload = impl_->device.offload()) offload->raise_failure();
}

std::optional<Range> Optimizer::shard(std::size_t parameter) const {
  return impl_->parameters.at(parameter).shard;
}

std::vector<Shard> Optimizer::owners(std::size_t parameter) const {
  if (!shard(parameter)) return {};
  impl_->parallel.check_layout();
  return impl_->parallel.sync().sharding().owners(parameter);
}

std::optional<std::uint64_t> Optimizer::shard_signature() const {
  const Sharding& sharding = impl_->parallel.last_sync().sharding();
  if (sharding.is_sharded()) impl_->parallel.check_layout();
  return sharding.signature(impl_->parameters.entries());
}

std::vector<std::int64_t> Optimizer::state_strides(std::size_t parameter) const {
  const Entry& entry = impl_->parameters.at(parameter);
  return dense_strides(entry.weight.shape, entry.order);
}

std::optional<ParameterState> Optimizer::whole_state(std::size_t parameter) {
  impl_->device.wait();
  return halfstep::whole_state(impl_->parameters, parameter, impl_->parallel, impl_->backend());
}

// Offload.

Tensor Optimizer::offload_gradient(std::size_t parameter, const Tensor& gradient,
                                   const std::optional<TensorView>& sum, int threads) {
  require(impl_->host_gradients() != nullptr && impl_->options.offload.value().gradients,
          "Only parameters on a GPU, with Offload::gradients, can offload their gradients.");
  require(!is_averaged(parameter), "The ranks average the gradient of '",
          this->parameter(parameter).name, "' on the GPU, so it cannot be offloaded before.");
  return halfstep::offload_gradient(impl_->parameters, impl_->device, parameter, gradient, sum,
                                    threads_for(threads));
}

void Optimizer::wait_for_gradients() {
  if (auto* gradients = impl_->host_gradients()) gradients->wait();
}

void Optimizer::reserve_state() {
  halfstep::reserve_state(impl_->parameters, impl_->device, impl_->options.ema.has_value());
}

void Optimizer::check_intact() const { impl_->check_intact(); }

void Optimizer::mark_restored() {
  impl_->device.for_each_offload([](offload::OffloadBackend& one) { one.mark_restored(); });
}

void Optimizer::sleep(const std::string& path) {
  Impl& s = *impl_;
  require(s.parameters.all_fused(),
          "sleep works with the built-in rules, not with an optimizer that is wrapped.");
  require<StepError>(!s.backend().capturing(), "sleep cannot be captured in a CUDA graph.");
  s.wait();
  s.check_intact();
  s.monitor->fetch_all();
  s.device.release_work();
  put_to_sleep(s.parameters, s.device, path, s.options.allocator);
  s.update.matrices().release_scratch();
  s.parallel.last_sync().release_buffers();
  if (auto* offload = s.device.offload()) offload->release_buffers();
}

void Optimizer::wake() { wake_up(impl_->parameters, impl_->device); }
bool Optimizer::is_asleep() const { return impl_->device.sleeper() != nullptr; }

// Settings.

const Hyperparameters& Optimizer::hyperparameters(std::size_t group) const {
  return impl_->parameters.group(group).hyperparameters;
}

void Optimizer::set_hyperparameters(std::size_t group, const Hyperparameters& hyperparameters) {
  // A captured step would go on with the old formula's kernel.
  if (impl_->parameters.set_hyperparameters(group, hyperparameters))
    impl_->backend().release_work();
  impl_->backend().set_group_settings(group, impl_->parameters.settings()[group]);
}

const std::string& Optimizer::rule(std::optional<std::size_t> group) const {
  return group ? impl_->parameters.group(*group).rule->name : impl_->options.rule;
}

std::optional<double> Optimizer::max_grad_norm() const { return impl_->options.max_grad_norm; }

void Optimizer::set_max_grad_norm(std::optional<double> norm) {
  validate(Options{.max_grad_norm = norm});
  impl_->options.max_grad_norm = norm;
}

double Optimizer::lr() const { return hyperparameters(0).lr; }

void Optimizer::set_lr(double lr) {
  for (std::size_t group = 0; group < impl_->parameters.groups().size(); ++group) {
    Hyperparameters changed = hyperparameters(group);
    changed.lr = lr;
    set_hyperparameters(group, changed);
  }
}

void Optimizer::set_lr_source(std::size_t group, const std::optional<TensorView>& lr) {
  impl_->parameters.set_lr_source(group, lr);
}

double Optimizer::loss_scale() {
  impl_->scaling.apply(impl_->backend());
  return impl_->backend().control().loss_scale;
}

Tensor Optimizer::loss_scale_on_device() { return impl_->backend().loss_scale(); }

LossScaleStatus Optimizer::loss_scale_status() {
  LossScaling& scaling = impl_->scaling;
  scaling.apply(impl_->backend());
  return {scaling.undecided(), scaling.scales() ? std::optional(scaling.epoch()) : std::nullopt};
}

void Optimizer::override_loss_scale(std::optional<double> scale) {
  impl_->scaling.set_override(scale);
  impl_->scaling.apply(impl_->backend());  // Now, so that replays of a graph see it.
}

// Parameters and state.

std::size_t Optimizer::size() const { return impl_->parameters.entries().size(); }
Device Optimizer::device() const { return impl_->parameters.device(); }
const Parameter& Optimizer::parameter(std::size_t parameter) const {
  return impl_->parameters.at(parameter);
}

void Optimizer::regroup(std::vector<Group> groups,
                        std::span<const std::optional<std::size_t>> previous) {
  impl_->regroup(std::move(groups), previous);
}

const ParameterState* Optimizer::state(std::size_t parameter) const {
  const auto& state = impl_->parameters.at(parameter).state;
  return state ? &*state : nullptr;
}

void Optimizer::make_state(std::span<const std::size_t> parameters, bool all_moments) {
  impl_->update.check_finished();
  halfstep::make_state(impl_->parameters, parameters, all_moments, impl_->device);
}

void Optimizer::keep_spare_moments(std::span<const std::size_t> parameters, bool keep) {
  impl_->update.check_finished();
  halfstep::keep_spare_moments(impl_->parameters, parameters, keep, impl_->device);
}

void Optimizer::start_averages(std::span<const std::size_t> parameters) {
  impl_->start_averages(parameters, 0);
}

std::uint64_t Optimizer::state_version() const { return impl_->parameters.state_changes(); }

RunState Optimizer::run_state() {
  RunState state = impl_->scaling.save(impl_->backend());
  const auto may_round = [](const Entry& entry) { return entry.format != Format{}; };
  if (impl_->options.seed != 0 || std::ranges::any_of(impl_->parameters.entries(), may_round)) {
    state.seed = impl_->options.seed;
  }
  if (!impl_->options.skip_spikes) return state;
  math::NormHistory history = impl_->backend().history();
  for (i32 age = history.count - 1; age >= 0; --age) {
    state.recent_norms.push_back(math::norm_at(history, age));
  }
  state.spikes_in_a_row = history.spikes;
  return state;
}

void Optimizer::set_run_state(const RunState& state) {
  validate(state);
  impl_->monitor->restart(state.steps);
  RunState taken = state;
  if (!impl_->options.ema && std::exchange(taken.ema_steps, 0) > 0 && impl_->options.log) {
    impl_->options.log(
        LogLevel::warning,
        "The saved run has an EMA, which this optimizer drops since it has no `ema`.");
  }
  impl_->scaling.restore(taken, impl_->backend());
  if (state.seed && *state.seed != impl_->options.seed) {
    impl_->backend().release_work();  // A captured step would go on with the old noise.
    impl_->options.seed = *state.seed;
    impl_->parameters.set_seed(*state.seed);
  }
  const auto& guard = impl_->options.skip_spikes;
  if (!guard) return;
  const DefaultFloatMode mode;
  math::NormHistory history{.spikes = state.spikes_in_a_row};
  for (const double norm : state.recent_norms) math::remember_norm(*guard, history, norm);
  impl_->backend().set_history(history);
}

Tensor Optimizer::master(std::size_t parameter) {
  return master_of(impl_->parameters, parameter, impl_->parallel, impl_->device.state_backend());
}

std::optional<Tensor> Optimizer::average(std::size_t parameter) {
  impl_->device.wait();
  return average_of(impl_->parameters, parameter, impl_->parallel, impl_->backend());
}

Tensor Optimizer::ema_rate_on_device() {
  Tensor rate = impl_->backend().loss_scale();  // The control block's first field.
  rate.data = static_cast<char*>(rate.data) + offsetof(math::Control, ema_rate);
  return rate;
}

void Optimizer::refresh_masters() {
  impl_->parallel.wait();
  halfstep::refresh_masters(impl_->parameters, impl_->device.state_backend());
}

MemoryUse Optimizer::memory() const {
  MemoryUse use{.buffers = impl_->plan.bytes() + impl_->update.matrices().bytes() +
                           impl_->backend().buffer_bytes()};
  impl_->parallel.last_sync().add_memory(use);
  add_memory(impl_->parameters, use);
  return use;
}

}  // namespace halfstep
