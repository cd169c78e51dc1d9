// What every step does for each tensor: see that its state is still the engine's, and find its
// weight and gradient. Whatever looks as it did in the last step takes a short way.
#include <algorithm>
#include <bit>

#include "core/stopwatch.h"
#include "core/text.h"
#include "engine.h"
#include "step/stepper.h"

namespace halfstep::python {
namespace {

constexpr std::size_t kHintsAhead = 3;

}  // namespace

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

bool Engine::same_params(const nb::list& param_groups) {
  if (param_groups.size() != group_sizes_.size()) return false;
  std::size_t next = 0;
  for (std::size_t g = 0; g < group_sizes_.size(); ++g) {
    const nb::object params = param_groups[g][keys_.params];
    if (!nb::isinstance<nb::list>(params) || nb::len(params) != group_sizes_[g]) return false;
    for (std::size_t i = 0; i < group_sizes_[g]; ++i) {
      if (PyList_GET_ITEM(params.ptr(), i) != params_[next++].ptr()) return false;
    }
  }
  return true;
}

std::uint64_t Engine::digest_of(PyObject* entry) {
  std::uint64_t digest = 0;
  for (const auto [key, value] : nb::borrow<nb::dict>(entry)) {
    digest = mixed(digest, std::bit_cast<std::uintptr_t>(key.ptr()));
    if (!PyObject_TypeCheck(value.ptr(), reinterpret_cast<PyTypeObject*>(tensor_type_.ptr())))
      continue;
    const auto [data, layout] = reader_.glance(value);
    digest = mixed(mixed(digest, std::bit_cast<std::uintptr_t>(data)), layout);
  }
  return digest | 1;
}

bool Engine::still_owns(std::size_t index, nb::handle entry) {
  if (!PyDict_Check(entry.ptr())) return false;
  const std::uint64_t digest = digest_of(entry.ptr());
  if (digest == seen_states_[index].digest) return true;
  if (!owns(index, entry)) return false;
  SeenState& seen = seen_states_[index] = {digest};
  seen.hints.add_object(entry.ptr());
  const auto* table =
      reinterpret_cast<char*>(reinterpret_cast<PyDictObject*>(entry.ptr())->ma_keys);
  seen.hints.add_object(table);
  seen.hints.add_object(table + 64);
  for (const auto [key, value] : nb::borrow<nb::dict>(entry)) {
    if (is_plain(value)) seen.hints.add_tensor(value, false);
  }
  return true;
}

std::uint64_t Engine::state_changes() { return stepper_of(optimizer_).parameters.state_changes(); }

bool Engine::matches(const nb::list& param_groups, const nb::dict& state) {
  Stopwatch watch;
  if (!same_params(param_groups)) return false;
  const Parameters& parameters = stepper_of(optimizer()).parameters;
  if (seen_states_.empty() || states_seen_at_ != state_changes()) {
    seen_states_.assign(params_.size(), {});
    states_seen_at_ = state_changes();
    with_state_ = std::ranges::count_if(parameters.entries(),
                                        [](const Entry& e) { return e.state.has_value(); });
  }
  // Walking the dict spares a call of the tensors' __hash__, which is written in Python.
  std::size_t owned = 0;
  std::size_t next = 0;
  for (const auto [param, entry] : state) {
    const bool in_order = next < params_.size() && param.is(params_[next]);
    const auto index = in_order ? next : index_of(param);
    if (!index) continue;
    next = *index + 1;
    if (const std::size_t ahead = *index + kHintsAhead; ahead < params_.size()) {
      __builtin_prefetch(params_[ahead].ptr());
      seen_states_[ahead].hints.fetch();
    }
    if (PyDict_Check(entry.ptr()) && PyDict_Size(entry.ptr()) == 0) continue;
    if (!still_owns(*index, entry)) return false;
    ++owned;
  }
  handover_seconds_ = watch.lap();
  return owned == with_state_;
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
  Optimizer& core = optimizer();
  Seen& seen = seen_.at(index);
  const nb::object weight = weight_of(index);
  const Glance glance = reader_.glance(weight);
  if (glance.layout != 0 && glance == seen.weight) return true;
  const TensorView& old = core.parameter(index).weight;
  try {
    const TensorView& now = reader_.view(weight);
    if (now.dtype != old.dtype || now.shape != old.shape || now.device != old.device) return false;
    core.set_weight(index, now);
    seen = {glance};
    if (is_plain(weight)) seen.hints.add_tensor(weight, true);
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

void Engine::bind_gradient(std::size_t index, nb::object& gradient) {
  // Under ZeRO, backward's hooks set gradients too.
  const bool plain = !averages_ && !complex_[index] && !gradient.attr(keys_.is_neg)().is(Py_True);
  const Glance now = plain ? reader_.glance(gradient) : Glance{};
  Seen& seen = seen_[index];
  const Glance last = std::exchange(seen.gradient, {});
  if (now.data != last.data) {
    seen.gradient_hints = {};
  } else if (now.data != nullptr && seen.gradient_hints.empty() && is_plain(gradient)) {
    seen.gradient_hints.add_tensor(gradient, false);
  }
  if (now.layout != 0 && now.layout == last.layout &&
      stepper_of(optimizer_).parameters.move_gradient(index, now.data)) {
    seen.gradient = now;
    return;
  }
  try {
    const nb::object given = gradient;
    optimizer_.set_gradient(index, view_gradient(gradient));
    if (gradient.is(given)) seen.gradient = now;
  } catch (const ArgumentError& cause) {
    throw StepError(
        cat("The gradient of '", optimizer_.parameter(index).name, "' ", cause.what(), "."));
  }
}

std::optional<std::pair<nb::list, nb::list>> Engine::bind(const nb::list& given) {
  Stopwatch watch;
  Optimizer& core = optimizer();
  nb::list stepped;
  nb::list gradients;
  for (std::size_t i = 0; i < params_.size(); ++i) {
    if (i + kHintsAhead < seen_.size()) {
      seen_[i + kHintsAhead].hints.fetch();
      seen_[i + kHintsAhead].gradient_hints.fetch();
    }
    const bool is_given = i < given.size() && !given[i].is(Py_Ellipsis);
    nb::object gradient = is_given ? given[i] : gradient_of(i);
    // With averaging, another rank may have the gradient.
    if (!gradient.is_none() || averages_) {
      if (!bind_weight(i)) return std::nullopt;
      if (!gradient.is_none() || params_[i].attr("requires_grad").is(Py_True)) {
        stepped.append(params_[i]);
        if (indirect_[i]) stepped.append(weight_of(i));
      }
    }
    if (averages_) {
      if (is_as_announced(i, gradient)) continue;
      announced_[i] = {};
    }
    if (gradient.is_none()) {
      core.clear_gradient(i);
      continue;
    }
    const nb::object unresolved = gradient;
    bind_gradient(i, gradient);
    if (averages_ && is_given) announce(i, unresolved, gradient);
    gradients.append(gradient);
  }
  handover_seconds_ += watch.lap();
  return std::pair(stepped, gradients);
}

}  // namespace halfstep::python
