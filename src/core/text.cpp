#include "core/text.h"

#include <array>
#include <charconv>

namespace halfstep {

std::string to_string(double value) {
  std::array<char, 32> text{};
  return {text.data(), std::to_chars(text.data(), text.data() + text.size(), value).ptr};
}

std::string to_string(const std::vector<std::int64_t>& sizes) {
  std::string text;
  for (const auto size : sizes) text += cat(text.empty() ? "" : ", ", size);
  return cat("[", text, "]");
}

std::string describe(const TensorView& tensor) {
  return cat(tensor.dtype, " ", tensor.shape, " on ", tensor.device);
}

}  // namespace halfstep
