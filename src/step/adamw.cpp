// Runs the phases of a step. The parts it joins know nothing of each other.
#include <halfstep/adamw.h>

#include <limits>
#include <utility>

#include "backend/backend.h"
#include "backend/cpu/threads.h"
#include "comm/alone.h"
#include "core/stopwatch.h"
#include "step/journal.h"
#include "step/loss_scaling.h"
#include "step/options.h"
#include "step/parameters.h"
#include "step/plan.h"
#include "step/state.h"

namespace halfstep {
namespace {

int threads_for(const StepOptions& options) {
  return options.threads > 0 ? options.threads : cpu::step_threads(0);
}

}  // namespace

struct AdamW::Parts {
  Parts(std::vector<Group> groups, Options given)
      : options(std::move(given)),
        parameters(std::move(groups)),
        backend(make_backend(parameters.device(), options)),
        scaling(options.loss_scale) {
    if (parameters.any_float16()) scaling.notice_float16();
    scaling.apply(*backend);
  }

  [[nodiscard]] Work work(const StepOptions& step) const {
    Work work = plan.work();
    work.hyperparameters = parameters.hyperparameters();
    work.lr_sources = parameters.lr_sources();
    work.threads = threads_for(step);
    work.settings = {
        .max_norm = options.max_grad_norm.value_or(math::kInfinity),
        .norm_type = options.norm_type,
        .grad_multiplier = step.grad_multiplier,
        .max_skipped_steps = options.max_skipped_steps.value_or(std::numeric_limits<i64>::max()),
        .groups = static_cast<i32>(work.hyperparameters.size()),
        .ranks = communicator->size(),
        .rank = communicator->rank(),
        .clip_per_group = options.clip_per_group};
    return work;
  }

  Journal::Context context() {
    return {*backend, parameters, scaling, options, communicator->rank()};
  }

  Options options;
  Parameters parameters;
  std::unique_ptr<Backend> backend;
  std::shared_ptr<Communicator> communicator = std::make_shared<Alone>();
  LossScaling scaling;
  Plan plan;
  Journal journal;
  double prepare_seconds = 0;
};

AdamW::AdamW(std::vector<Group> groups, Options options) {
  validate(options);
  parts_ = std::make_unique<Parts>(std::move(groups), std::move(options));
}

AdamW::AdamW(AdamW&&) noexcept = default;
AdamW& AdamW::operator=(AdamW&&) noexcept = default;
AdamW::~AdamW() = default;

double AdamW::begin_backward() {
  parts_->scaling.begin_backward(*parts_->backend);
  return parts_->backend->control().loss_scale;
}

std::optional<Tensor> AdamW::begin_backward_on_device() {
  parts_->scaling.begin_backward(*parts_->backend);
  if (!parts_->scaling.scales()) return std::nullopt;
  return parts_->backend->loss_scale();
}

void AdamW::set_stream(void* stream) { parts_->backend->set_stream(stream); }

void AdamW::set_gradient(std::size_t parameter, const TensorView& gradient) {
  parts_->parameters.set_gradient(parameter, gradient);
}

void AdamW::clear_gradient(std::size_t parameter) { parts_->parameters.clear_gradient(parameter); }

void AdamW::set_weight(std::size_t parameter, const TensorView& weight) {
  parts_->parameters.set_weight(parameter, weight);
}

void AdamW::prepare(const StepOptions& options) {
  Stopwatch watch;
  Parts& p = *parts_;
  validate(options);
  if (p.parameters.device().type == DeviceType::cpu) p.parameters.read_lr_sources();
  p.scaling.apply(*p.backend);
  bool any_gradient = false;
  std::vector<std::size_t> stateless;
  for (std::size_t i = 0; i < size(); ++i) {
    const Entry& entry = p.parameters.entries()[i];
    any_gradient = any_gradient || entry.gradient;
    if (entry.gradient && !entry.state) stateless.push_back(i);
  }
  if (any_gradient) p.scaling.check_loss_was_scaled();
  if (p.parameters.needs_plan()) check_steppable(p.parameters);
  allocate_state(p.parameters, stateless, *p.backend, Paging::now, threads_for(options));
  p.plan.refresh(p.parameters);
  p.prepare_seconds += watch.lap();
}

void AdamW::step(const StepOptions& options) {
  prepare(options);
  Parts& p = *parts_;
  const Work work = p.work(options);

  p.communicator->all_gather(p.backend->measure(work));
  p.backend->decide(work);
  p.backend->update(work);
  p.scaling.end_step();

  const double seconds = std::exchange(p.prepare_seconds, 0);
  if (p.backend->capturing()) return;
  const bool on_host = p.backend->state_device().type == DeviceType::cpu;
  p.journal.add_step(p.context(), seconds, on_host ? work.threads : 0);
}

std::optional<Report> AdamW::report() { return parts_->journal.latest(parts_->context()); }

const Hyperparameters& AdamW::hyperparameters(std::size_t group) const {
  return parts_->parameters.hyperparameters(group);
}

void AdamW::set_hyperparameters(std::size_t group, const Hyperparameters& hyperparameters) {
  parts_->parameters.set_hyperparameters(group, hyperparameters);
  parts_->backend->set_hyperparameters(group, hyperparameters);
}

void AdamW::set_lr_source(std::size_t group, const std::optional<TensorView>& lr) {
  parts_->parameters.set_lr_source(group, lr);
}

double AdamW::lr() const { return hyperparameters(0).lr; }

void AdamW::set_lr(double lr) {
  for (std::size_t group = 0; group < parts_->parameters.hyperparameters().size(); ++group) {
    Hyperparameters changed = hyperparameters(group);
    changed.lr = lr;
    set_hyperparameters(group, changed);
  }
}

double AdamW::loss_scale() {
  parts_->scaling.apply(*parts_->backend);
  return parts_->backend->control().loss_scale;
}

void AdamW::override_loss_scale(std::optional<double> scale) {
  parts_->scaling.set_override(scale);
  parts_->scaling.apply(*parts_->backend);  // Now, so that replays of a graph see it.
}

std::size_t AdamW::size() const { return parts_->parameters.entries().size(); }

Device AdamW::device() const { return parts_->parameters.device(); }

const Parameter& AdamW::parameter(std::size_t parameter) const {
  return parts_->parameters.at(parameter);
}

void AdamW::regroup(std::vector<Group> groups,
                    std::span<const std::optional<std::size_t>> previous) {
  Parts& p = *parts_;
  Parameters next(std::move(groups));
  next.inherit(p.parameters, previous);
  p.journal.fetch_all(p.context());
  p.backend->release_work();
  if (next.device() != p.parameters.device()) {
    auto backend = make_backend(next.device(), p.options);
    backend->set_control(p.backend->control());
    p.backend = std::move(backend);
  }
  p.parameters = std::move(next);
  if (p.parameters.any_float16()) p.scaling.notice_float16();
}

const ParameterState* AdamW::state(std::size_t parameter) const {
  const auto& state = parts_->parameters.at(parameter).state;
  return state ? &*state : nullptr;
}

void AdamW::make_state(std::span<const std::size_t> parameters) {
  parts_->backend->release_work();
  allocate_state(parts_->parameters, parameters, *parts_->backend, Paging::on_write, 0);
}

RunState AdamW::run_state() { return parts_->scaling.save(*parts_->backend); }

void AdamW::set_run_state(const RunState& state) {
  validate(state);
  parts_->scaling.restore(state, *parts_->backend);
}

Tensor AdamW::master(std::size_t parameter) {
  const Entry& entry = parts_->parameters.at(parameter);
  std::vector<Walk> walks;
  const Segment segment = segment_of(entry, walks);
  return tensor_like(entry, real_dtype(entry.weight.dtype), entry.weight.device,
                     parts_->backend->copy_master(segment, walks), 0);
}

void AdamW::refresh_masters() {
  std::vector<Walk> walks;
  std::vector<Segment> segments;
  for (const Entry& entry : parts_->parameters.entries()) {
    if (entry.state && entry.state->master) segments.push_back(segment_of(entry, walks));
  }
  for (const Segment& segment : segments) parts_->backend->reset_master(segment, walks);
}

MemoryUse AdamW::memory() const {
  MemoryUse use{.buffers = parts_->plan.bytes() + parts_->backend->buffer_bytes()};
  for (const Entry& entry : parts_->parameters.entries()) {
    use.weights += entry.weight.bytes();
    if (entry.gradient) use.gradients += entry.gradient->bytes();
    if (const auto& state = entry.state) {
      use.masters += state->master ? state->master->bytes() : 0;
      use.moments += state->exp_avg.bytes() + state->exp_avg_sq.bytes();
      use.buffers += state->step.bytes();
    }
  }
  return use;
}

}  // namespace halfstep
