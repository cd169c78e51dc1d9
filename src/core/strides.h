// The shapes and strides of views: checks, and how a kernel finds a strided tensor's elements.
#pragma once

#include <halfstep/tensor.h>

#include <optional>
#include <span>
#include <string_view>
#include <utility>
#include <vector>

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

/// Dimensions from the fastest to the slowest in memory.
using DimOrder = std::vector<std::size_t>;

/// Why this view is unfit to be a weight or gradient, such as "has no memory". Empty if fit.
std::string flaw_of(const TensorView& tensor, bool any_dtype = false);

DimOrder row_major(std::size_t dims);
DimOrder memory_order(const TensorView& tensor);
/// The strides of a tensor without gaps whose dimensions lie in this order.
std::vector<i64> dense_strides(const std::vector<i64>& shape, const DimOrder& order);

/// The layout for visiting the elements in `order`. Empty if they are contiguous. Throws StepError,
/// naming `name`, past kMaxStridedDims.
std::optional<StridedLayout> strided_layout(const TensorView& tensor, const DimOrder& order,
                                            std::string_view name);

/// Whether two elements may lie at one address, as in an expanded tensor.
bool may_overlap_itself(const TensorView& tensor);

/// The indices of the first two tensors, by address, that share a byte. Pairs of which neither is
/// among the first `written` do not count. Where ranges of addresses meet, visits every element.
std::optional<std::pair<std::size_t, std::size_t>> find_shared_memory(
    std::span<const TensorView* const> tensors, std::size_t written);

}  // namespace halfstep
