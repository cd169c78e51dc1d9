#include "step/offloading.h"

#include "backend/cpu/cpu_backend.h"
#include "core/text.h"
#include "step/plan.h"
#include "step/state.h"

namespace halfstep {

Tensor offload_gradient(Parameters& parameters, DeviceContext& device, std::size_t index,
                        const Tensor& gradient, const std::optional<TensorView>& sum, int threads) {
  const Entry& entry = parameters.at(index);
  std::vector<StridedLayout> layouts;
  // Binding a tensor validates it.
  const auto operand_of = [&](const TensorView& tensor, bool on_host) {
    parameters.set_gradient(index, tensor);
    const Operand operand = gradient_of(entry, layouts);
    parameters.clear_gradient(index);
    require<StepError>(operand.on_host == on_host, "The ", on_host ? "sum" : "gradient", " of '",
                       entry.name, "' is on ", tensor.device, ", which offload does not expect.");
    return operand;
  };
  const Operand source = operand_of(gradient, false);
  const Operand earlier = sum ? operand_of(*sum, true) : Operand{};
  device.wait();  // The last update may still read the memory that this gradient will take.
  const auto [memory, stored] = device.offload()->host_gradients()->send(
      index, {source, layouts, entry.range()}, gradient.owner, device.ops().mark(),
      {earlier, layouts, entry.range()}, threads);
  if (!gradient.owner) device.offload()->host_gradients()->wait();
  return tensor_like(entry, stored.dtype, {}, memory, 0);
}

void reserve_state(const Parameters& parameters, DeviceContext& device, bool with_averages) {
  const offload::OffloadBackend* backend = device.offload();
  if (backend == nullptr || backend->file() == nullptr) return;
  // Averages have an allocation of their own, which is rounded up too.
  backend->file()->reserve(bytes_to_come(parameters, with_averages, *backend) +
                           2 * cpu::kLargestPage);
}

}  // namespace halfstep
