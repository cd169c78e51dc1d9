// Prints why a parameter on a GPU is refused, and fails if it is not.
#include <halfstep/halfstep.h>

#include <cstdio>

int main() {
  float never_read = 0;
  const halfstep::TensorView weight{.data = &never_read, .device = {halfstep::DeviceType::cuda, 0}};
  try {
    const halfstep::Optimizer optimizer({{.parameters = {{.weight = weight}}}}, {});
  } catch (const halfstep::Error& error) {
    std::puts(error.what());
    return 0;
  }
  return 1;
}
