// The public face of the Stepper.
#include <halfstep/optimizer.h>

#include <cmath>
#include <map>
#include <utility>

#include "core/float_mode.h"
#include "math/catalogue.h"
#include "step/norms.h"
#include "step/options.h"
#include "step/state.h"
#include "step/stepper.h"

namespace halfstep {

Stepper& stepper_of(Optimizer& optimizer) { return *optimizer.parts_; }

Optimizer::Optimizer(std::vector<Group> groups, Options options) {
  validate(options);
  parts_ = std::make_unique<Parts>(std::move(groups), std::move(options));
}

Optimizer::Optimizer(Optimizer&&) noexcept = default;
Optimizer& Optimizer::operator=(Optimizer&&) noexcept = default;
Optimizer::~Optimizer() = default;

double Optimizer::begin_backward() {
  parts_->scaling.begin_backward(*parts_->backend);
  return parts_->backend->control().loss_scale;
}

std::optional<Tensor> Optimizer::begin_backward_on_device() {
  parts_->scaling.begin_backward(*parts_->backend);
  if (!parts_->scaling.scales()) return std::nullopt;
  return parts_->backend->loss_scale();
}

void Optimizer::set_stream(void* stream) {
  parts_->backend->set_stream(stream);
  parts_->bench.set_stream(stream);
  if (is_external(rule())) parts_->bench.tools().join();  // It may still be writing weights.
  if (zero::Shards* shards = parts_->team.shards()) shards->tools().set_stream(stream);
}

void Optimizer::set_gradient(std::size_t parameter, const TensorView& gradient) {
  parts_->parameters.set_gradient(parameter, gradient);
  if (zero::Shards* shards = parts_->shards()) shards->rounds().changed(parameter);
}

void Optimizer::clear_gradient(std::size_t parameter) {
  parts_->parameters.clear_gradient(parameter);
  if (zero::Shards* shards = parts_->shards()) shards->rounds().changed(parameter);
}

void Optimizer::set_weight(std::size_t parameter, const TensorView& weight) {
  if (parts_->shards() != nullptr && weight != this->parameter(parameter).weight) wait(parameter);
  parts_->parameters.set_weight(parameter, weight);
}

void Optimizer::prepare(const StepOptions& options) { parts_->prepare(options); }

void Optimizer::step(const StepOptions& options) { parts_->step(options, std::nullopt); }

const std::vector<std::size_t>& Optimizer::pending() const { return parts_->pending; }

void Optimizer::finish_step(int threads) { parts_->finish_step(threads); }

void Optimizer::abort_step(const Error& error) { parts_->step({}, Failure(error)); }

void Optimizer::distribute(const Parallel& parallel, std::vector<Placement> placements) {
  parts_->distribute(parallel, std::move(placements));
}

bool Optimizer::knows_layout() const { return parts_->knows_layout; }

std::vector<std::optional<double>> Optimizer::grad_norms(int threads) {
  Parts& p = *parts_;
  std::vector<std::optional<double>> norms;
  p.with_averages(
      threads, [&] { check_steppable(p.parameters); },
      [&](int team_size) {
        norms = norm_of_each(p.team, p.parameters, p.bench, p.options.norm_type, team_size);
      });
  const double scale = loss_scale();
  for (auto& norm : norms) {
    if (norm) *norm /= scale;
  }
  return norms;
}

double Optimizer::clip_gradients(double max_norm, double norm_type, int threads) {
  Parts& p = *parts_;
  const auto check = [&] {
    require(max_norm >= 0, "max_norm must be at least 0, not ", max_norm, ".");
    validate(Options{.norm_type = norm_type});
    require(p.shards() == nullptr, "Under ZeRO no rank has the averaged gradients to clip. Give ",
            "the optimizer a max_grad_norm.");
    check_writable(p.parameters);
  };
  double norm = 0;
  p.with_averages(threads, check, [&](int team_size) {
    threads = team_size;
    norm = norm_of_all(p.team, p.parameters, p.bench, norm_type, max_norm, threads);
  });
  // As in torch, a NaN norm makes all gradients NaN; but no limit leaves them alone.
  const double factor = max_norm / (norm + 1e-6);
  if (!std::isinf(max_norm) && !(factor >= 1))
    scale_gradients(p.parameters, p.bench, factor, threads);
  return norm;
}

std::optional<Report> Optimizer::report() { return parts_->journal.latest(parts_->context()); }

const Hyperparameters& Optimizer::hyperparameters(std::size_t group) const {
  return parts_->parameters.hyperparameters(group);
}

void Optimizer::set_hyperparameters(std::size_t group, const Hyperparameters& hyperparameters) {
  const int formula = math::formula_for(rule(), this->hyperparameters(group));
  parts_->parameters.set_hyperparameters(group, hyperparameters);
  // A captured step would go on with the old formula's kernel.
  if (math::formula_for(rule(), hyperparameters) != formula) parts_->backend->release_work();
  parts_->backend->set_hyperparameters(group, hyperparameters);
}

void Optimizer::set_lr_source(std::size_t group, const std::optional<TensorView>& lr) {
  parts_->parameters.set_lr_source(group, lr);
}

const std::string& Optimizer::rule() const { return parts_->options.rule; }

std::optional<double> Optimizer::max_grad_norm() const { return parts_->options.max_grad_norm; }

void Optimizer::set_max_grad_norm(std::optional<double> norm) {
  validate(Options{.max_grad_norm = norm});
  parts_->options.max_grad_norm = norm;
}

double Optimizer::lr() const { return hyperparameters(0).lr; }

void Optimizer::set_lr(double lr) {
  for (std::size_t group = 0; group < parts_->parameters.hyperparameters().size(); ++group) {
    Hyperparameters changed = hyperparameters(group);
    changed.lr = lr;
    set_hyperparameters(group, changed);
  }
}

double Optimizer::loss_scale() {
  parts_->scaling.apply(*parts_->backend);
  return parts_->backend->control().loss_scale;
}

void Optimizer::override_loss_scale(std::optional<double> scale) {
  parts_->scaling.set_override(scale);
  parts_->scaling.apply(*parts_->backend);  // Now, so that replays of a graph see it.
}

std::size_t Optimizer::size() const { return parts_->parameters.entries().size(); }

Device Optimizer::device() const { return parts_->parameters.device(); }

const Parameter& Optimizer::parameter(std::size_t parameter) const {
  return parts_->parameters.at(parameter);
}

void Optimizer::regroup(std::vector<Group> groups,
                        std::span<const std::optional<std::size_t>> previous) {
  parts_->regroup(std::move(groups), previous);
}

const ParameterState* Optimizer::state(std::size_t parameter) const {
  const auto& state = parts_->parameters.at(parameter).state;
  return state ? &*state : nullptr;
}

void Optimizer::make_state(std::span<const std::size_t> parameters) {
  Parts& p = *parts_;
  p.check_finished();
  std::vector<std::size_t> distinct;
  std::map<std::size_t, std::optional<ParameterState>> before;
  for (const std::size_t index : parameters) {
    if (before.emplace(index, p.parameters.at(index).state).second) distinct.push_back(index);
  }
  p.release_state();
  for (const std::size_t index : distinct) p.parameters.set_state(index, std::nullopt);
  try {
    allocate_state(p.parameters, distinct, *p.backend, Paging::on_write, 0);
  } catch (...) {
    for (auto& [index, state] : before) p.parameters.set_state(index, std::move(state));
    throw;
  }
}

RunState Optimizer::run_state() {
  RunState state = parts_->scaling.save(*parts_->backend);
  if (!parts_->options.skip_spikes) return state;
  math::NormHistory history = parts_->backend->history();
  for (i32 age = history.count - 1; age >= 0; --age) {
    state.recent_norms.push_back(math::norm_at(history, age));
  }
  state.spikes_in_a_row = history.spikes;
  return state;
}

void Optimizer::set_run_state(const RunState& state) {
  validate(state);
  parts_->journal.restart(parts_->context(), state.steps);
  parts_->watch.forget();
  parts_->scaling.restore(state, *parts_->backend);
  const auto& guard = parts_->options.skip_spikes;
  if (!guard) return;
  const DefaultFloatMode mode;
  math::NormHistory history{.spikes = state.spikes_in_a_row};
  for (const double norm : state.recent_norms) math::remember_norm(*guard, history, norm);
  parts_->backend->set_history(history);
}

Tensor Optimizer::master(std::size_t parameter) {
  const Entry& entry = parts_->parameters.at(parameter);
  parts_->wait();
  std::vector<Walk> walks;
  const Segment segment = segment_of(entry, walks);
  const DType dtype = real_dtype(entry.weight.dtype);
  const auto own = parts_->backend->copy_master(segment, walks);
  if (!entry.shard) return tensor_like(entry, dtype, entry.weight.device, own, 0);
  parts_->check_layout();
  parts_->shards()->on_all_ranks(parameter, true);
  return whole_of(*parts_->shards(), entry, parameter,
                  {own.get(), dtype, {segment.count}, {}, entry.weight.device});
}

void Optimizer::refresh_masters() {
  parts_->wait();
  std::vector<Walk> walks;
  std::vector<Segment> segments;
  for (const Entry& entry : parts_->parameters.entries()) {
    if (entry.state && entry.state->master) segments.push_back(segment_of(entry, walks));
  }
  for (const Segment& segment : segments) parts_->backend->reset_master(segment, walks);
}

MemoryUse Optimizer::memory() const {
  MemoryUse use{.buffers = parts_->plan.bytes() + parts_->backend->buffer_bytes() +
                           parts_->team.averager().bytes()};
  if (zero::Shards* shards = parts_->team.shards()) {
    use.mean_gradients = shards->rounds().reducer().mean_bytes();
    use.buffers += shards->rounds().reducer().buffer_bytes() + shards->gatherer().buffer_bytes();
  }
  for (const Entry& entry : parts_->parameters.entries()) {
    use.weights += entry.weight.bytes();
    if (entry.gradient) use.gradients += entry.gradient->bytes();
    if (const auto& state = entry.state) {
      use.masters += state->master ? state->master->bytes() : 0;
      for (const Tensor& moment : state->moments) use.moments += moment.bytes();
      for (const Tensor& scales : state->scales) use.moments += scales.bytes();
      use.buffers += state->step.bytes() + (state->gradient ? state->gradient->bytes() : 0);
    }
  }
  return use;
}

}  // namespace halfstep
