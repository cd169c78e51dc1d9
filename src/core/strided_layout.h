// How a kernel finds the elements of a tensor that is not laid out like the state.
#pragma once

#include "core/portable.h"

namespace halfstep {

/// The most dimensions left after merging those that are adjacent in memory.
inline constexpr int kMaxStridedDims = 8;

/// Sizes and strides, fastest dimension first.
struct StridedLayout {
  i64 dims;
  i64 sizes[kMaxStridedDims];
  i64 strides[kMaxStridedDims];

  bool operator==(const StridedLayout&) const = default;
};

/// The offset of element number `index` of the strided layout, in elements from the tensor's start.
HALFSTEP_INLINE i64 offset_of(const StridedLayout& strided, i64 index) {
  i64 offset = 0;
#ifdef __CUDA_ARCH__
#pragma unroll 1
#endif
  for (i64 d = 0; d + 1 < strided.dims; ++d) {
    offset += index % strided.sizes[d] * strided.strides[d];
    index /= strided.sizes[d];
  }
  return offset + index * strided.strides[strided.dims - 1];
}

}  // namespace halfstep
