// 8-bit moments outside a step, on the host.
#pragma once

#include "math/lean.h"

namespace halfstep::math {

inline float decode_one(bool square, u8 code, u16 scale) {
  const u32 floor = u32{scale} << 16;
  return square ? Code<true>::decode<float>(&code, floor)
                : Code<false>::decode<float>(&code, floor);
}

/// At most kGroup values, to nearest. Returns their scale.
template <bool kSquare>
u16 encode_group_as(const float* values, i64 count, u8* codes) {
  // A state dict may hold anything.
  const auto value = [&](i64 i) { return kSquare && !(values[i] > 0) ? 0 : values[i]; };
  u32 largest = 0;
  for (i64 i = 0; i < count; ++i) largest = larger(largest, bit_cast<u32>(value(i)) & ~kSignBit);
  const u32 floor = Code<kSquare>::floor_for(largest);
  for (i64 i = 0; i < count; ++i) {
    codes[i] = static_cast<u8>(Code<kSquare>::encode(value(i), floor, kNoNoise));
  }
  return static_cast<u16>(floor >> 16);
}

inline u16 encode_group(bool square, const float* values, i64 count, u8* codes) {
  return square ? encode_group_as<true>(values, count, codes)
                : encode_group_as<false>(values, count, codes);
}

}  // namespace halfstep::math
