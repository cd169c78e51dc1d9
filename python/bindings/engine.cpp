#include "engine.h"

#include <utility>

#include "core/stopwatch.h"
#include "core/text.h"
#include "math/catalogue.h"

namespace halfstep::python {

Engine::Engine(const std::vector<GroupSpec>& groups, Options options)
    : optimizer_(read_groups(groups), with_log(std::move(options))) {
  // Codes have keys of their own, so that no other optimizer takes them for values.
  for (const std::string name : math::moments_of(optimizer_.rule())) {
    moment_keys_.push_back({intern(name.c_str()), intern((name + "_codes").c_str()),
                            intern((name + "_scales").c_str())});
  }
  remember(groups);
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
            static_cast<DType>(nb::cast<int>(expected_dtype(param)));
      } catch (const ArgumentError& cause) {
        throw ArgumentError(cat("Parameter '", name, "' ", cause.what(), "."));
      }
    }
  }
  return groups;
}

void Engine::remember(const std::vector<GroupSpec>& specs) {
  params_.clear();
  indirect_.clear();
  complex_.clear();
  arrays_known_.clear();
  group_sizes_.clear();
  indices_.clear();
  for (const auto& spec : specs) {
    group_sizes_.push_back(std::get<3>(spec).size());
    for (const auto& [name, param] : std::get<3>(spec)) {
      indices_.emplace(param.ptr(), params_.size());
      params_.push_back(param);
      complex_.push_back(param.attr("is_complex")().is(Py_True));
      indirect_.push_back(nb::cast<bool>(local_.attr("is_indirect")(param)));
    }
  }
  announced_.assign(params_.size(), {});
}

void Engine::regroup(const std::vector<GroupSpec>& groups,
                     const std::vector<std::optional<std::size_t>>& previous) {
  optimizer().regroup(read_groups(groups), previous);
  remember(groups);
}

std::optional<std::size_t> Engine::index_of(nb::handle param) const {
  const auto found = indices_.find(param.ptr());
  return found == indices_.end() ? std::nullopt : std::optional(found->second);
}

const nb::object& Engine::master_key(const Tensor& master) const {
  return master.dtype == DType::int16 ? keys_.master_remainder : keys_.master;
}

bool Engine::views(PyObject* entry, const nb::object& key, const Tensor& tensor) {
  PyObject* value = PyDict_GetItem(entry, key.ptr());
  if (value == nullptr || !nb::isinstance(value, tensor_type_)) return false;
  try {
    const TensorView& view = reader_.view(value);
    if (view.dtype != tensor.dtype || view.shape != tensor.shape) return false;
    for (std::size_t d = 0; d < view.strides.size(); ++d) {
      if (view.shape[d] > 1 && view.strides[d] != tensor.strides[d]) return tensor.elements() == 0;
    }
    return view.data == tensor.data || tensor.elements() == 0;
  } catch (const ArgumentError&) {
    return false;
  }
}

bool Engine::owns(std::size_t index, nb::handle entry) {
  const ParameterState* state = optimizer().state(index);
  PyObject* dict = entry.ptr();
  if (state == nullptr || !PyDict_Check(dict) || !views(dict, keys_.step, state->step))
    return false;
  for (std::size_t k = 0; k < state->moments.size(); ++k) {
    const auto& [values, codes, scales] = moment_keys_[k];
    const bool coded = !state->scales.empty();
    if (!views(dict, coded ? codes : values, state->moments[k])) return false;
    if (coded && !views(dict, scales, state->scales[k])) return false;
  }
  return !state->master || views(dict, master_key(*state->master), *state->master);
}

std::vector<nb::object> Engine::indirect_params() const {
  std::vector<nb::object> found;
  for (std::size_t i = 0; i < params_.size(); ++i) {
    if (indirect_[i]) found.push_back(params_[i]);
  }
  return found;
}

bool Engine::same_params(const nb::list& param_groups) {
  if (param_groups.size() != group_sizes_.size()) return false;
  std::size_t next = 0;
  for (std::size_t g = 0; g < group_sizes_.size(); ++g) {
    const nb::object params = param_groups[g][keys_.params];
    if (!nb::isinstance<nb::list>(params) || nb::len(params) != group_sizes_[g]) return false;
    for (const nb::handle param : nb::borrow<nb::list>(params)) {
      if (!param.is(params_[next++])) return false;
    }
  }
  return true;
}

bool Engine::matches(const nb::list& param_groups, const nb::dict& state) {
  Stopwatch watch;
  if (!same_params(param_groups)) return false;
  // Walking the dict spares a call of the tensors' __hash__, which is written in Python.
  std::size_t owned = 0;
  for (const auto [param, entry] : state) {
    const auto index = index_of(param);
    if (!index || (PyDict_Check(entry.ptr()) && PyDict_Size(entry.ptr()) == 0)) continue;
    if (!owns(*index, entry)) return false;
    ++owned;
  }
  std::size_t expected = 0;
  for (std::size_t i = 0; i < params_.size(); ++i) expected += optimizer_.state(i) != nullptr;
  handover_seconds_ = watch.lap();
  return owned == expected;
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

nb::object Engine::weight_of(std::size_t index) {
  return indirect_[index] ? local_.attr("weight_of")(params_[index]) : params_[index];
}

nb::object Engine::gradient_of(std::size_t index) {
  const nb::object& param = params_[index];
  if (indirect_[index]) return local_.attr("gradient_of")(param);
  if (nb::hasattr(param, keys_.main_grad)) {
    if (nb::object main = nb::getattr(param, keys_.main_grad); !main.is_none()) return main;
  }
  return nb::getattr(param, keys_.grad);
}

bool Engine::bind_weight(std::size_t index) {
  const TensorView& old = optimizer().parameter(index).weight;
  try {
    const TensorView& now = reader_.view(weight_of(index));
    if (now.dtype != old.dtype || now.shape != old.shape || now.device != old.device) return false;
    optimizer_.set_weight(index, now);
    return true;
  } catch (const ArgumentError&) {
    return false;  // Regrouping will say what is wrong with it.
  }
}

// Autograd can leave three kinds of gradient whose memory does not hold their values.
const TensorView& Engine::view_gradient(nb::object& gradient) {
  if (gradient.attr(keys_.is_neg)().is(Py_True)) gradient = gradient.attr("resolve_neg")();
  const TensorView& view = reader_.view(gradient);
  if (reader_.was_complex() && gradient.attr("is_conj")().is(Py_True)) {
    gradient = gradient.attr("resolve_conj")();
    return reader_.view(gradient);
  }
  if (view.data != nullptr || !gradient.attr("_is_zerotensor")().is(Py_True)) return view;
  gradient = nb::module_::import_("torch").attr("zeros_like")(gradient);
  return reader_.view(gradient);
}

std::optional<std::pair<nb::list, nb::list>> Engine::bind() {
  Stopwatch watch;
  Optimizer& core = optimizer();
  nb::list stepped;
  nb::list gradients;
  for (std::size_t i = 0; i < params_.size(); ++i) {
    nb::object gradient = gradient_of(i);
    // With averaging, another rank may have the gradient.
    if (!gradient.is_none() || averages_) {
      if (!bind_weight(i)) return std::nullopt;
      if (!gradient.is_none() || params_[i].attr("requires_grad").is(Py_True)) {
        stepped.append(params_[i]);
        if (indirect_[i]) stepped.append(weight_of(i));
      }
    }
    if (is_as_announced(i, gradient)) continue;
    announced_[i] = {};
    if (gradient.is_none()) {
      core.clear_gradient(i);
      continue;
    }
    try {
      core.set_gradient(i, view_gradient(gradient));
    } catch (const ArgumentError& cause) {
      throw StepError(cat("The gradient of '", core.parameter(i).name, "' ", cause.what(), "."));
    }
    gradients.append(gradient);
  }
  handover_seconds_ += watch.lap();
  return std::pair(stepped, gradients);
}

void Engine::set_lr_source(std::size_t group, nb::handle lr) {
  optimizer().set_lr_source(group, lr.is_none() ? std::nullopt : std::optional(reader_.view(lr)));
}

std::vector<std::size_t> Engine::prepare(const StepOptions& options) {
  Optimizer& core = optimizer();
  arrays_known_.resize(params_.size());
  for (std::size_t i = 0; i < params_.size(); ++i) arrays_known_[i] = arrays_of(i);
  core.prepare(options);
  return take_fresh();
}

int Engine::arrays_of(std::size_t index) const {
  const ParameterState* state = optimizer_.state(index);
  return state == nullptr ? -1 : static_cast<int>(state->moments.size());
}

std::vector<std::size_t> Engine::take_fresh() {
  std::vector<std::size_t> fresh;
  for (std::size_t i = 0; !stepping_ && i < arrays_known_.size(); ++i) {
    if (std::exchange(arrays_known_[i], arrays_of(i)) != arrays_of(i)) fresh.push_back(i);
  }
  return fresh;
}

void Engine::distribute(const std::shared_ptr<Communicator>& group,
                        const std::shared_ptr<Communicator>& data,
                        const std::vector<std::optional<std::shared_ptr<Communicator>>>& group_data,
                        std::vector<Placement> placements, const std::optional<Zero>& zero) {
  Parallel parallel{group, data, {}, zero.value_or(Zero{})};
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
