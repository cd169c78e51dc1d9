#include <halfstep/tensor.h>

#include "core/float_mode.h"
#include "math/elementwise.h"

namespace halfstep {

std::uint16_t to_float16(float value) {
  const DefaultFloatMode mode;
  // Volatile pins the arithmetic between the two changes of mode.
  const volatile float pinned = value;
  const volatile u32 bits = math::narrow_to_half<u32, float>(pinned);
  return static_cast<u16>(bits);
}

std::uint16_t to_bfloat16(float value) {
  math::BFloat rounded{};
  math::store_rounded(&rounded, value);
  return rounded.bits;
}

float from_float16(std::uint16_t bits) {
  // Rounding downwards would turn the formula's x - x into -0.
  if ((bits & 0x7FFFU) == 0) return from_bfloat16(bits);
  return math::widen_half<float>(u32{bits});
}

float from_bfloat16(std::uint16_t bits) { return bit_cast<float>(u32{bits} << 16); }

}  // namespace halfstep
