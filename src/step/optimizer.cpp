// The public face of the Stepper.
#include <halfstep/optimizer.h>

#include <utility>

#include "core/text.h"
#include "step/options.h"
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

void Optimizer::expect_float16() { parts_->scaling.start_now(*parts_->backend); }

void Optimizer::set_gradient_factors(std::vector<double> factors, double clipped_by) {
  require(factors.empty() || factors.size() == size(), "There are ", factors.size(),
          " factors for ", size(), " parameters.");
  require(clipped_by > 0 && clipped_by <= 1, "clipped_by must be over 0 and at most 1, not ",
          clipped_by, ".");
  parts_->edits.factors = std::move(factors);
  parts_->edits.clipped_by = clipped_by;
}

const std::vector<double>& Optimizer::gradient_factors() const { return parts_->edits.factors; }

void Optimizer::set_stream(void* stream) {
  parts_->backend->set_stream(stream);
  parts_->bench.set_stream(stream);
  if (is_external(rule())) parts_->bench.tools().join();  // It may still be writing weights.
  if (zero::Shards* shards = parts_->team.shards()) shards->tools().set_stream(stream);
}

void Optimizer::set_gradient(std::size_t parameter, const TensorView& gradient) {
  parts_->parameters.set_gradient(parameter, gradient);
  parts_->changed(parameter);
}

void Optimizer::clear_gradient(std::size_t parameter) {
  parts_->parameters.clear_gradient(parameter);
  parts_->changed(parameter);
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

std::optional<Report> Optimizer::report() { return parts_->journal.latest(parts_->context()); }

const Hyperparameters& Optimizer::hyperparameters(std::size_t group) const {
  return parts_->parameters.hyperparameters(group);
}

void Optimizer::set_hyperparameters(std::size_t group, const Hyperparameters& hyperparameters) {
  // A captured step would go on with the old formula's kernel.
  if (parts_->parameters.set_hyperparameters(group, hyperparameters)) {
    parts_->backend->release_work();
  }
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

}  // namespace halfstep
