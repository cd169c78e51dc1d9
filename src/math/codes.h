// Encodes and decodes 8-bit moments on the host, outside a step.
#pragma once

#include "math/low_precision.h"

namespace halfstep::math {

inline float decode_one(bool square, u8 code, u16 scale) {
  return square ? value_of_code<true>(code, scale) : value_of_code<false>(code, scale);
}

/// Encodes at most kGroup values, rounding to nearest. Returns their scale.
template <bool kSquare>
u16 encode_group_as(const float* values, i64 count, u8* codes) {
  // A loaded state dict may hold negative or NaN squares.
  const auto rounded = [&](i64 i) {
    return round_code(kSquare && !(values[i] > 0) ? 0 : values[i], kNoNoise) >> 16;
  };
  u32 largest = 0;
  for (i64 i = 0; i < count; ++i) largest = larger(largest, Code<kSquare>::magnitude(rounded(i)));
  const u32 floor = Code<kSquare>::floor_for(largest);
  for (i64 i = 0; i < count; ++i)
    codes[i] = static_cast<u8>(Code<kSquare>::encode(rounded(i), zero_for(floor)));
  return static_cast<u16>(floor);
}

inline u16 encode_group(bool square, const float* values, i64 count, u8* codes) {
  return square ? encode_group_as<true>(values, count, codes)
                : encode_group_as<false>(values, count, codes);
}

}  // namespace halfstep::math
