#include "backend/backend.h"

#include <halfstep/backends.h>

#include "backend/cpu/cpu_backend.h"
#include "backend/cpu/dispatch.h"
#include "core/text.h"

namespace halfstep {

std::unique_ptr<Backend> make_backend(Device device) {
  require(device.type == DeviceType::cpu, "The parameters are on ", device,
          ", but halfstep steps only tensors on the CPU.");
  return cpu::make_backend(cpu::chosen_kernels());
}

Backends backends() {
  Backends found;
  found.cpu = cpu::chosen_kernels().name;
  for (const auto* kernels : cpu::available_kernels()) {
    found.cpu_available.emplace_back(kernels->name);
  }
  return found;
}

std::string version() { return HALFSTEP_VERSION; }

}  // namespace halfstep
