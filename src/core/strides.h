// Checks and arithmetic on the shapes and strides of views.
#pragma once

#include <halfstep/tensor.h>

#include <optional>
#include <string_view>
#include <vector>

#include "core/strided_layout.h"

namespace halfstep {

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

/// The addresses from a tensor's lowest byte to just past its highest. It must have elements.
struct Hull {
  std::uintptr_t begin;
  std::uintptr_t end;
};
Hull hull_of(const TensorView& tensor);

/// Whether any byte belongs to both. Where their hulls meet, this visits every element.
bool share_memory(const TensorView& a, const TensorView& b);

}  // namespace halfstep
