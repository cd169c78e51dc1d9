#include "checkpoint/manifest.h"

#include <array>

#include "core/text.h"

namespace halfstep {

std::string to_string(TensorKind kind) {
  constexpr std::array kNames{"parameter", "weight", "buffer", "state", "extra"};
  return kNames.at(static_cast<std::size_t>(kind));
}

std::string checkpoint::key_of(std::string_view tensor, std::string_view slot, i64 id) {
  return cat(tensor, ":", slot, ":", id);
}

}  // namespace halfstep
