#include "tensor_binder.h"

#include <utility>

#include "core/text.h"

namespace halfstep::python {

TensorBinder::TensorBinder(const Host& host, std::vector<TorchTensor> params)
    : host_(&host), params_(std::move(params)), announced_(params_.size()) {
  for (const TorchTensor& param : params_) {
    indices_.emplace(param.ptr(), seen_.size());
    seen_.push_back({param.attr("is_complex")().is(Py_True), host.is_indirect(param).is(Py_True)});
  }
}

std::optional<std::size_t> TensorBinder::index_of(nb::handle param) const {
  const auto found = indices_.find(param.ptr());
  return found == indices_.end() ? std::nullopt : std::optional(found->second);
}

TensorSignature TensorBinder::signature_of(nb::handle tensor) {
  const TensorSignature direct = host_->memory.signature(tensor);
  return direct.layout != 0 ? direct : reader_.signature(tensor);
}

nb::object TensorBinder::weight_of(std::size_t index) {
  return seen_[index].is_indirect ? host_->weight_of(params_[index]) : params_[index];
}

nb::object TensorBinder::gradient_of(std::size_t index, bool is_grad_plain) {
  const nb::object& param = params_[index];
  if (seen_[index].is_indirect) return host_->gradient_of(param);
  if (nb::hasattr(param, main_grad_)) {
    if (nb::object main = nb::getattr(param, main_grad_); !main.is_none()) return main;
  }
  const nb::handle direct = is_grad_plain ? host_->memory.gradient(param) : nb::handle();
  return direct ? nb::borrow(direct) : nb::getattr(param, grad_);
}

bool TensorBinder::bind_weight(Optimizer& core, std::size_t index) {
  Seen& seen = seen_.at(index);
  const nb::object weight = weight_of(index);
  const TensorSignature signature = signature_of(weight);
  if (signature.layout != 0 && signature == seen.weight) return true;
  const TensorView& old = core.parameter(index).weight;
  try {
    const TensorView& now = reader_.view(weight);
    if (now.dtype != old.dtype || now.shape != old.shape || now.device != old.device) return false;
    core.set_weight(index, now);
    seen = {seen.is_complex, seen.is_indirect, signature};
    return true;
  } catch (const ArgumentError&) {
    return false;  // Regrouping will report what is wrong with the weight.
  }
}

// Autograd can leave three kinds of gradient whose memory does not hold their values.
const TensorView& TensorBinder::view_gradient(nb::object& gradient) {
  if (gradient.attr(is_neg_)().is(Py_True)) gradient = gradient.attr("resolve_neg")();
  const TensorView& view = reader_.view(gradient);
  if (reader_.was_complex() && gradient.attr("is_conj")().is(Py_True)) {
    gradient = gradient.attr("resolve_conj")();
    return reader_.view(gradient);
  }
  if (view.data != nullptr || !host_->is_zero_tensor(gradient).is(Py_True)) return view;
  gradient = host_->torch.attr("zeros_like")(gradient);
  return reader_.view(gradient);
}

void TensorBinder::bind_gradient(Optimizer& core, std::size_t index, nb::object& gradient,
                                 bool averages) {
  Seen& seen = seen_[index];
  // Under ZeRO, backward's hooks set gradients too.
  const bool may_move = !averages && !seen.is_complex;
  TensorSignature now = may_move ? host_->memory.signature(gradient) : TensorSignature{};
  if (may_move && now.layout == 0 && !gradient.attr(is_neg_)().is(Py_True)) {
    now = reader_.signature(gradient);
  }
  const TensorSignature last = std::exchange(seen.gradient, {});
  if (now.layout != 0 && now.layout == last.layout && core.move_gradient(index, now.data)) {
    seen.gradient = now;
    return;
  }
  try {
    const nb::object given = gradient;
    core.set_gradient(index, view_gradient(gradient));
    if (gradient.is(given)) seen.gradient = now;
  } catch (const ArgumentError& cause) {
    throw StepError(cat("The gradient of '", core.parameter(index).name, "' ", cause.what(), "."));
  }
}

std::optional<TensorBinder::Bound> TensorBinder::bind(Optimizer& core, const nb::list& given,
                                                      bool averages) {
  Bound bound;
  const bool is_grad_plain = host_->memory.is_grad_plain();
  for (std::size_t i = 0; i < params_.size(); ++i) {
    host_->memory.fetch_ahead(params_, i);
    const bool is_given = i < given.size() && !given[i].is(Py_Ellipsis);
    nb::object gradient = is_given ? given[i] : gradient_of(i, is_grad_plain);
    // With averaging, another rank may have the gradient.
    if (!gradient.is_none() || averages) {
      if (!bind_weight(core, i)) return std::nullopt;
      if (!gradient.is_none() || params_[i].attr("requires_grad").is(Py_True)) {
        bound.weights.append(params_[i]);
        if (seen_[i].is_indirect) bound.weights.append(weight_of(i));
      }
    } else if (core.state(i) != nullptr && !bind_weight(core, i)) {
      return std::nullopt;  // An EMA reads this weight too.
    }
    if (averages) {
      if (is_as_announced(i, gradient)) continue;
      forget(i);
    }
    if (gradient.is_none()) {
      core.clear_gradient(i);
      continue;
    }
    const nb::object unresolved = gradient;
    bind_gradient(core, i, gradient, averages);
    if (averages && is_given) announced_[i] = as_announced(unresolved, gradient);
    bound.gradients.append(gradient);
  }
  return bound;
}

TensorBinder::Announced TensorBinder::as_announced(const nb::object& given, nb::object resolved) {
  return {given, std::move(resolved), nb::cast<std::int64_t>(host_->version_of(given)),
          signature_of(given).data};
}

bool TensorBinder::is_as_announced(std::size_t index, const nb::object& gradient) {
  const Announced& then = announced_[index];
  if (!gradient.is(then.given)) return false;
  const Announced now = as_announced(gradient, {});
  return now.version == then.version && now.data == then.data;
}

TensorView TensorBinder::announce(std::size_t index, const nb::object& gradient) {
  nb::object resolved = gradient;
  TensorView view = view_gradient(resolved);
  announced_.at(index) = as_announced(gradient, resolved);
  return view;
}

bool TensorBinder::forget(std::size_t index) {
  return std::exchange(announced_.at(index), {}).given.is_valid();
}

}  // namespace halfstep::python
