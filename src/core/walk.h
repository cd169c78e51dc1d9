// How a kernel finds the elements of a tensor that is not laid out like the state.
#pragma once

#include "core/portable.h"

namespace halfstep {

/// The most dimensions left after merging those that are adjacent in memory.
inline constexpr int kMaxWalkDims = 8;

/// Sizes and strides, fastest dimension first.
struct Walk {
  i64 dims;
  i64 sizes[kMaxWalkDims];
  i64 strides[kMaxWalkDims];

  bool operator==(const Walk&) const = default;
};

/// Where the walk's element number `index` lies, in elements from the tensor's start.
HALFSTEP_INLINE i64 offset_of(const Walk& walk, i64 index) {
  i64 offset = 0;
#ifdef __CUDA_ARCH__
#pragma unroll 1
#endif
  for (i64 d = 0; d + 1 < walk.dims; ++d) {
    offset += index % walk.sizes[d] * walk.strides[d];
    index /= walk.sizes[d];
  }
  return offset + index * walk.strides[walk.dims - 1];
}

}  // namespace halfstep
