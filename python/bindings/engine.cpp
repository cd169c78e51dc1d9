#include "engine.h"

#include <algorithm>

#include "backend/cpu/threads.h"
#include "bindings.h"
#include "core/stopwatch.h"
#include "core/text.h"

namespace halfstep::python {
namespace {

std::vector<TorchTensor> params_of(const std::vector<GroupSpec>& specs) {
  std::vector<TorchTensor> params;
  for (const auto& spec : specs) {
    for (const auto& [name, param, gradient_dtype] : std::get<std::vector<ParamSpec>>(spec))
      params.push_back(param);
  }
  return params;
}

}  // namespace

Engine::Engine(nb::handle host, const std::vector<GroupSpec>& groups, Options options)
    : host_(host),
      tensors_(host_, params_of(groups)),
      optimizer_(read_groups(groups), with_log(std::move(options))),
      states_(host_, optimizer_, tensors_) {
  remember(groups);
}

Options Engine::with_log(Options options) {
  options.log = [this](LogLevel level, const std::string& text) {
    log_.emplace_back(level == LogLevel::warning, text);
  };
  return options;
}

Optimizer& Engine::optimizer() {
  require<StepError>(!is_busy(), "This optimizer is in the middle of a step on another thread.");
  return optimizer_;
}

Optimizer& Engine::on_stream() {
  if (const Device device = optimizer().device(); device.type == DeviceType::cuda) {
    const nb::object stream = host_.torch.attr("cuda").attr("current_stream")(device.index);
    optimizer().set_stream(as_stream(nb::int_(stream.attr("cuda_stream"))));
  }
  return optimizer_;
}

std::vector<Group> Engine::read_groups(const std::vector<GroupSpec>& specs) {
  std::vector<Group> groups;
  for (const auto& [group_name, rule, hyperparameters, format, params, keys, matrices] : specs) {
    Group& group = groups.emplace_back(
        Group{group_name, hyperparameters, {}, format, rule, matrices.value_or(Matrices{})});
    for (const auto& [name, param, gradient_dtype] : params) {
      const nb::object weight = host_.weight_of(param);
      group.parameters.push_back({.name = name,
                                  .weight = reader_.view_of(weight, "Parameter '", name, "'"),
                                  .frozen = !param.attr("requires_grad").is(Py_True),
                                  .gradient_dtype = static_cast<DType>(gradient_dtype)});
    }
  }
  return groups;
}

void Engine::remember(const std::vector<GroupSpec>& specs) {
  groups_.clear();
  std::vector<const math::RuleInfo*> rules;
  for (const auto& [name, rule, hyperparameters, format, params, keys, matrices] : specs) {
    groups_.push_back({&math::rule_named(rule), params.size(), keys});
    rules.resize(rules.size() + params.size(), groups_.back().rule);
  }
  states_.follow(std::move(rules));
}

void Engine::regroup(const std::vector<GroupSpec>& groups,
                     const std::vector<std::optional<std::size_t>>& previous) {
  // Make all Python calls first, so that Ctrl-C cannot leave engine and optimizer out of sync.
  TensorBinder next(host_, params_of(groups));
  on_stream().regroup(read_groups(groups), previous);
  std::swap(tensors_, next);  // Releasing a parameter may run Python, so the old ones go last.
  remember(groups);
}

void Engine::distribute(const Ranks& group, const std::optional<Ranks>& data,
                        const std::vector<std::optional<Ranks>>& group_data,
                        std::vector<Placement> placements, const std::optional<Zero>& zero,
                        bool broadcast_weights) {
  Parallel parallel{group, data.value_or(nullptr), {}, zero.value_or(Zero{}), broadcast_weights};
  for (const auto& ranks : group_data) parallel.group_data.push_back(ranks.value_or(nullptr));
  on_stream().distribute(parallel, std::move(placements));
  const auto is_given = [](const auto& ranks) { return ranks != nullptr; };
  averages_ = parallel.data || parallel.zero.stage > 0 ||
              std::ranges::any_of(parallel.group_data, is_given);
}

bool Engine::same_groups(const nb::list& param_groups) {
  if (param_groups.size() != groups_.size()) return false;
  auto next = tensors_.params().begin();
  for (std::size_t g = 0; g < groups_.size(); ++g) {
    const nb::object group = param_groups[g];
    if (!PyDict_Check(group.ptr())) return false;
    const nb::object params = group["params"];
    if (!nb::isinstance<nb::list>(params) || nb::len(params) != groups_[g].size) return false;
    for (std::size_t i = 0; i < groups_[g].size; ++i) {
      if (list_item(params, i) != (next++)->ptr()) return false;
    }
    for (const auto [key, then] : groups_[g].keys) {
      const nb::handle now = PyDict_GetItem(group.ptr(), key.ptr());
      if (!then.equal(now ? now : Py_Ellipsis)) return false;
    }
  }
  return true;
}

bool Engine::matches(const nb::list& param_groups, const nb::dict& state, int threads) {
  on_stream();
  return same_groups(param_groups) && states_.matches(state, threads);
}

void Engine::read_settings(const nb::list& param_groups) {
  Optimizer& core = optimizer();
  for (std::size_t g = 0; g < groups_.size(); ++g) {
    const nb::object group = param_groups[g];
    // A learning rate on the parameters' GPU is read there, so that the host need not wait.
    std::optional<TensorView> source;
    if (core.device().type == DeviceType::cuda) {
      const nb::object lr = group.attr("get")("lr");
      if (nb::isinstance(lr, host_.tensor_type) && lr.attr("is_floating_point")().is(Py_True)) {
        if (const TensorView& view = reader_.view(lr); view.device == core.device()) source = view;
      }
    }
    const auto lr = source ? std::optional(core.hyperparameters(g).lr) : std::nullopt;
    core.set_hyperparameters(g,
                             python::read_settings(*groups_[g].rule, group, g, host_.number, lr));
    core.set_lr_source(g, source);
  }
}

std::optional<TensorBinder::Bound> Engine::bind(const GivenGradients& gradients) {
  const auto& [given, factors, clipped_by] = gradients;
  optimizer().set_gradient_factors(factors, clipped_by);
  return tensors_.bind(optimizer_, given, averages_);
}

bool Engine::step(const nb::list& param_groups, const nb::dict& state,
                  const GivenGradients& gradients, double grad_multiplier, int pool,
                  std::optional<double> outer_scale, bool overflowed, nb::handle listener) {
  StepOptions options{grad_multiplier, cpu::step_threads(pool), outer_scale, overflowed};
  Stopwatch timer;
  const auto bound = matches(param_groups, state, options.threads) ? bind(gradients) : std::nullopt;
  if (!bound) return false;
  binding_seconds_ = timer.lap();
  listener.attr("bound")(bound->weights);
  read_settings(param_groups);
  states_.note_shown();
  options.on_prepared = [&] {
    const nb::gil_scoped_acquire gil;
    try {
      host_.memory.increment_versions(bound->weights);
      listener.attr("prepared")(states_.take_fresh());
    } catch (const nb::python_error& error) {
      if (!error.matches(PyExc_Exception)) throw;
      throw StepError(
          nb::cast<std::string>(nb::str(error.value())));  // The other ranks are waiting.
    }
  };

  std::exception_ptr error;
  bool refused = false;
  try {
    without_gil(&Optimizer::step, options);
  } catch (const NonFiniteError&) {
    error = std::current_exception();
  } catch (...) {
    error = std::current_exception();
    refused = true;
  }
  try {
    const auto sent = take_sent();
    forget_announced(std::nullopt);
    listener.attr("ended")(refused, states_.take_fresh(), sent, optimizer_.gradient_factors(),
                           optimizer_.pending(), optimizer_.loss_scale_status().epoch, take_log());
  } catch (...) {
    error = std::current_exception();
  }
  // Finish even after an error in the caller's update, so that no weight falls behind its master.
  if (!refused) without_gil(&Optimizer::finish_step, options.threads);
  if (error) std::rethrow_exception(error);
  return true;
}

std::optional<Report> Engine::report() {
  auto report = on_stream().report();
  if (report) report->timings.prepare += binding_seconds_;
  return report;
}

std::vector<std::pair<bool, std::string>> Engine::take_log() {
  return is_busy() ? decltype(log_)() : std::exchange(log_, {});
}

/// The optimizer releases a gradient once the current stream is past its last read. Torch's
/// allocator knows only the stream that a block was made on, and so is told of this one.
static void record_current_stream(nb::handle tensor) {
  const nb::error_scope pending;
  try {
    const nb::object cuda = nb::module_::import_("torch").attr("cuda");
    tensor.attr("record_stream")(cuda.attr("current_stream")(tensor.attr("device")));
  } catch (nb::python_error& error) {
    error.discard_as_unraisable("halfstep's release of a gradient");
  }
}

/// Keeps a gradient's memory alive, even if its `data` is replaced.
static std::shared_ptr<void> owner_of(nb::handle gradient, Device device) {
  return {gradient.attr("detach")().release().ptr(), [device](PyObject* alias) {
            if (!nb::is_alive()) return;
            const nb::gil_scoped_acquire gil;
            if (device.type == DeviceType::cuda) record_current_stream(alias);
            Py_DECREF(alias);
          }};
}

void Engine::gradient_ready(std::size_t index, const TorchTensor& gradient, int pool) {
  const int threads = cpu::step_threads(pool);
  try {
    on_stream().clear_gradient(index);
    const TensorView view = tensors_.announce(index, gradient);
    const Tensor lent{view, owner_of(tensors_.announced(index), view.device)};
    without_gil(&Optimizer::lend_gradient, index, lent, threads);
  } catch (const ArgumentError&) {
    forget_announced(index);  // The step tells all ranks.
  } catch (const StepError&) {
    forget_announced(index);
  }
}

TorchTensor Engine::offload_gradient(std::size_t index, TorchTensor gradient,
                                     const std::optional<TorchTensor>& sum, int pool) {
  const TensorView view = tensors_.view_gradient(gradient);
  const Tensor lent{view, owner_of(gradient, view.device)};
  const auto earlier = sum ? std::optional(reader_.view(*sum)) : std::nullopt;
  const Tensor on_host =
      without_gil(&Optimizer::offload_gradient, index, lent, earlier, cpu::step_threads(pool));
  return nb::borrow<TorchTensor>(states_.as_array(index, on_host, false));
}

std::vector<std::size_t> Engine::take_sent() {
  if (is_busy()) return {};
  auto sent = optimizer_.take_sent_gradients();
  for (const std::size_t index : sent) tensors_.forget(index);
  return sent;
}

void Engine::forget_announced(std::optional<std::size_t> index) {
  Optimizer& core = optimizer();
  for (std::size_t i = index.value_or(0); averages_ && i < (index ? *index + 1 : core.size());
       ++i) {
    if (tensors_.forget(i)) core.clear_gradient(i);
  }
}

int Engine::traverse(PyObject* self, visitproc visit, void* arg) {
  Py_VISIT(Py_TYPE(self));
  if (!nb::inst_ready(self)) return 0;
  for (const auto& param : nb::inst_ptr<Engine>(self)->tensors_.params()) Py_VISIT(param.ptr());
  return 0;
}

int Engine::clear(PyObject* self) {
  // Releasing a parameter may run code that looks at this engine again.
  if (nb::inst_ready(self)) std::ignore = nb::inst_ptr<Engine>(self)->tensors_.release();
  return 0;
}

}  // namespace halfstep::python
