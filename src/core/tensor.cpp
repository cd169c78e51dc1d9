#include <halfstep/tensor.h>

#include <array>

#include "core/text.h"

namespace halfstep {

std::size_t size_of(DType dtype) {
  constexpr std::array<std::size_t, 6> kSizes{2, 2, 4, 8, 2, 1};
  return kSizes.at(static_cast<std::size_t>(dtype));
}

std::string to_string(DType dtype) {
  constexpr std::array kNames{"float16", "bfloat16", "float32", "float64", "int16", "uint8"};
  return kNames.at(static_cast<std::size_t>(dtype));
}

std::string to_string(Device device) {
  return device.type == DeviceType::cpu ? "cpu" : cat("cuda:", device.index);
}

std::int64_t TensorView::elements() const {
  std::int64_t count = 1;
  for (const auto size : shape) count *= size;
  return count;
}

std::size_t TensorView::bytes() const {
  return static_cast<std::size_t>(elements()) * size_of(dtype);
}

}  // namespace halfstep
