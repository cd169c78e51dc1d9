// The engine's part in backward under ZeRO.
#include "engine.h"

namespace halfstep::python {

void Engine::announce(std::size_t index, nb::object given, nb::object resolved) {
  const auto version = nb::cast<std::int64_t>(given.attr(keys_.version));
  const void* data = reader_.glance(given).data;
  announced_[index] = {std::move(given), std::move(resolved), version, data};
}

void Engine::gradient_ready(std::size_t index, nb::object gradient, int threads) {
  Optimizer& core = optimizer();
  try {
    const nb::object given = gradient;
    const TensorView view = view_gradient(gradient);
    core.clear_gradient(index);
    announce(index, given, gradient);
    without_gil([&] { core.gradient_ready(index, view, threads); });
  } catch (const ArgumentError&) {
    forget_announced(index);  // The step tells all ranks.
  } catch (const StepError&) {
    forget_announced(index);
  }
}

bool Engine::is_as_announced(std::size_t index, nb::handle gradient) {
  const Announced& announced = announced_[index];
  return announced.given.is_valid() && gradient.is(announced.given) &&
         announced.version == nb::cast<std::int64_t>(gradient.attr(keys_.version)) &&
         announced.data == reader_.glance(gradient).data;
}

std::vector<std::size_t> Engine::take_sent() {
  if (stepping_) return {};
  auto sent = optimizer_.take_sent_gradients();
  for (const std::size_t index : sent) announced_[index] = {};
  return sent;
}

void Engine::forget_announced(std::optional<std::size_t> index) {
  Optimizer& core = optimizer();
  for (std::size_t i = index.value_or(0); i < (index ? *index + 1 : announced_.size()); ++i) {
    if (!announced_.at(i).given.is_valid()) continue;
    core.clear_gradient(i);
    announced_[i] = {};
  }
}

void Engine::wait(std::optional<std::size_t> index) {
  Optimizer& core = optimizer();
  without_gil([&] { core.wait(index); });
}

}  // namespace halfstep::python
