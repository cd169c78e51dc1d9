#include "engine.h"

#include <utility>

#include "core/stopwatch.h"
#include "core/text.h"
#include "math/catalogue.h"

namespace halfstep::python {

Engine::Engine(const std::vector<GroupSpec>& groups, Options options, bool sums_in_fp32)
    : sums_in_fp32_(sums_in_fp32), optimizer_(read_groups(groups), with_log(std::move(options))) {
  // Codes have keys of their own, so that no other optimizer takes them for values.
  for (const std::string name : math::moments_of(optimizer_.rule())) {
    moment_keys_.push_back({intern(name.c_str()), intern((name + "_codes").c_str()),
                            intern((name + "_scales").c_str())});
  }
  remember(groups, kinds_of(groups));
}

Options Engine::with_log(Options options) {
  options.log = [this](LogLevel level, const std::string& text) {
    log_.emplace_back(level == LogLevel::warning, text);
  };
  return options;
}

Optimizer& Engine::optimizer() {
  require<StepError>(!stepping_, "This optimizer is in the middle of a step on another thread.");
  return optimizer_;
}

std::vector<Group> Engine::read_groups(const std::vector<GroupSpec>& specs) {
  const nb::object expected_dtype =
      nb::module_::import_("halfstep._link").attr("gradient_dtype_number");
  std::vector<Group> groups;
  for (const auto& [group_name, hyperparameters, format, params] : specs) {
    Group& group = groups.emplace_back(Group{group_name, hyperparameters, {}, format});
    for (const auto& [name, param] : params) {
      try {
        group.parameters.push_back({name, reader_.view(local_.attr("weight_of")(param))});
        group.parameters.back().frozen = !param.attr("requires_grad").is(Py_True);
        group.parameters.back().gradient_dtype =
            static_cast<DType>(nb::cast<int>(expected_dtype(param, sums_in_fp32_)));
      } catch (const ArgumentError& cause) {
        throw ArgumentError(cat("Parameter '", name, "' ", cause.what(), "."));
      }
    }
  }
  return groups;
}

Engine::Kinds Engine::kinds_of(const std::vector<GroupSpec>& specs) {
  Kinds kinds;
  for (const auto& spec : specs) {
    for (const auto& [name, param] : std::get<3>(spec)) {
      kinds.complex.push_back(param.attr("is_complex")().is(Py_True));
      kinds.indirect.push_back(nb::cast<bool>(local_.attr("is_indirect")(param)));
    }
  }
  return kinds;
}

void Engine::remember(const std::vector<GroupSpec>& specs, Kinds kinds) {
  // Releasing a parameter may run Python, so the old ones go last.
  const auto old = std::exchange(params_, {});
  complex_ = std::move(kinds.complex);
  indirect_ = std::move(kinds.indirect);
  arrays_known_.clear();
  group_sizes_.clear();
  indices_.clear();
  for (const auto& spec : specs) {
    group_sizes_.push_back(std::get<3>(spec).size());
    for (const auto& [name, param] : std::get<3>(spec)) {
      indices_.emplace(param.ptr(), params_.size());
      params_.push_back(param);
    }
  }
  seen_.assign(params_.size(), {});
  seen_states_.clear();
  announced_.assign(params_.size(), {});
}

void Engine::regroup(const std::vector<GroupSpec>& groups,
                     const std::vector<std::optional<std::size_t>>& previous) {
  // All calls of Python come first, so that Ctrl-C cannot part the engine from the optimizer.
  Kinds kinds = kinds_of(groups);
  optimizer().regroup(read_groups(groups), previous);
  remember(groups, std::move(kinds));
}

std::optional<std::size_t> Engine::index_of(nb::handle param) const {
  const auto found = indices_.find(param.ptr());
  return found == indices_.end() ? std::nullopt : std::optional(found->second);
}

const nb::object& Engine::master_key(const Tensor& master) const {
  return master.dtype == DType::int16 ? keys_.master_remainder : keys_.master;
}

std::vector<nb::object> Engine::indirect_params() const {
  std::vector<nb::object> found;
  for (std::size_t i = 0; i < params_.size(); ++i) {
    if (indirect_[i]) found.push_back(params_[i]);
  }
  return found;
}

nb::dict Engine::as_entry(std::size_t index, const ParameterState* state) const {
  nb::dict entry;
  if (state == nullptr) return entry;
  const auto shown = [&](const Tensor& tensor) {
    const bool pairs = complex_[index] &&
                       (tensor.dtype == DType::float32 || tensor.dtype == DType::float64) &&
                       (state != optimizer_.state(index) || !optimizer_.shard(index));
    nb::object real = to_torch(tensor);
    return pairs ? nb::module_::import_("torch").attr("view_as_complex")(real) : real;
  };
  entry[keys_.step] = to_torch(state->step);
  for (std::size_t k = 0; k < state->moments.size(); ++k) {
    const auto& [values, codes, scales] = moment_keys_[k];
    entry[state->scales.empty() ? values : codes] = shown(state->moments[k]);
    if (!state->scales.empty()) entry[scales] = to_torch(state->scales[k]);
  }
  if (state->master) entry[master_key(*state->master)] = shown(*state->master);
  if (state->gradient) entry[keys_.gradient] = shown(*state->gradient);
  return entry;
}

void Engine::set_lr_source(std::size_t group, nb::handle lr) {
  optimizer().set_lr_source(group, lr.is_none() ? std::nullopt : std::optional(reader_.view(lr)));
}

std::vector<std::size_t> Engine::prepare(const StepOptions& options) {
  Optimizer& core = optimizer();
  if (arrays_known_.empty() || arrays_known_at_ != state_changes()) {
    arrays_known_.resize(params_.size());
    for (std::size_t i = 0; i < params_.size(); ++i) arrays_known_[i] = arrays_of(i);
    arrays_known_at_ = state_changes();
  }
  core.prepare(options);
  return take_fresh();
}

int Engine::arrays_of(std::size_t index) const {
  const ParameterState* state = optimizer_.state(index);
  return state == nullptr ? -1 : static_cast<int>(state->moments.size());
}

std::vector<std::size_t> Engine::take_fresh() {
  std::vector<std::size_t> fresh;
  if (stepping_ || std::exchange(arrays_known_at_, state_changes()) == state_changes())
    return fresh;
  for (std::size_t i = 0; i < arrays_known_.size(); ++i) {
    if (std::exchange(arrays_known_[i], arrays_of(i)) != arrays_of(i)) fresh.push_back(i);
  }
  return fresh;
}

void Engine::distribute(const std::shared_ptr<Communicator>& group,
                        const std::shared_ptr<Communicator>& data,
                        const std::vector<std::optional<std::shared_ptr<Communicator>>>& group_data,
                        std::vector<Placement> placements, const std::optional<Zero>& zero,
                        bool broadcast_weights) {
  Parallel parallel{group, data, {}, zero.value_or(Zero{}), broadcast_weights};
  bool averages = data != nullptr || zero;
  for (const auto& ranks : group_data) {
    parallel.group_data.push_back(ranks.value_or(nullptr));
    averages = averages || ranks;
  }
  optimizer().distribute(parallel, std::move(placements));
  averages_ = averages;
}

void Engine::step(const StepOptions& options) {
  Optimizer& core = optimizer();
  last_handover_seconds_ = handover_seconds_;
  without_gil([&] { core.step(options); });
}

std::optional<Report> Engine::report() {
  auto report = optimizer().report();
  if (report) report->timings.prepare += last_handover_seconds_;
  return report;
}

int Engine::traverse(PyObject* self, visitproc visit, void* arg) {
  Py_VISIT(Py_TYPE(self));
  if (!nb::inst_ready(self)) return 0;
  for (const auto& param : nb::inst_ptr<Engine>(self)->params_) Py_VISIT(param.ptr());
  return 0;
}

int Engine::clear(PyObject* self) {
  if (!nb::inst_ready(self)) return 0;
  // Releasing a parameter may run code that looks at this engine again.
  const auto params = std::exchange(nb::inst_ptr<Engine>(self)->params_, {});
  return 0;
}

}  // namespace halfstep::python
