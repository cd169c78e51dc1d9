// The engine's part in backward under ZeRO.
#include "engine.h"

namespace halfstep::python {

void Engine::gradient_ready(nb::handle param, int threads) {
  Optimizer& core = optimizer();
  const auto index = index_of(param);
  if (!index) return;
  Announced announced{nb::getattr(param, keys_.grad), gradient_of(*index)};
  if (announced.attached.is_none()) return;
  try {
    const TensorView view = view_gradient(announced.local);
    announced.version = nb::cast<std::int64_t>(announced.attached.attr(keys_.version));
    announced.data = view.data;
    core.clear_gradient(*index);
    announced_[*index] = {};
    without_gil([&] { core.gradient_ready(*index, view, threads); });
    announced_[*index] = std::move(announced);
  } catch (const CommunicationError&) {
    throw;
  } catch (const ArgumentError&) {  // NOLINT(bugprone-empty-catch): the step tells all ranks.
  } catch (const StepError&) {      // NOLINT(bugprone-empty-catch)
  }
  release_sent();
}

void Engine::end_backward(int threads) {
  Optimizer& core = optimizer();
  without_gil([&] { core.end_backward(threads); });
  release_sent();
}

bool Engine::is_as_announced(std::size_t index, nb::handle gradient) {
  const Announced& announced = announced_[index];
  return announced.attached.is_valid() && gradient.is(announced.local) &&
         announced.attached.is(nb::getattr(params_[index], keys_.grad)) &&
         announced.version == nb::cast<std::int64_t>(announced.attached.attr(keys_.version)) &&
         announced.data == reader_.view(gradient).data;
}

void Engine::release_sent() {
  if (stepping_) return;
  for (const std::size_t index : optimizer_.take_sent_gradients()) {
    announced_[index] = {};
    local_.attr("release_gradient")(params_[index]);
  }
}

void Engine::forget_announced() {
  Optimizer& core = optimizer();
  for (std::size_t i = 0; i < announced_.size(); ++i) {
    if (!announced_[i].attached.is_valid()) continue;
    core.clear_gradient(i);
    announced_[i] = {};
  }
}

void Engine::wait(std::optional<std::size_t> index) {
  Optimizer& core = optimizer();
  without_gil([&] { core.wait(index); });
}

}  // namespace halfstep::python
