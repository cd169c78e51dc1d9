#include "core/strides.h"

#include <algorithm>
#include <cstdlib>
#include <numeric>

#include "core/text.h"

namespace halfstep {
namespace {

// Far past any memory, and far from overflowing when turned into bytes of state.
constexpr i64 kMaxElements = i64{1} << 48;

std::vector<i64> strides_of(const TensorView& tensor) {
  if (!tensor.strides.empty()) return tensor.strides;
  return dense_strides(tensor.shape, row_major(tensor.shape.size()));
}

/// The addresses from a tensor's lowest byte to just past its highest. It must have elements.
struct Hull {
  std::uintptr_t begin;
  std::uintptr_t end;
};

Hull hull_of(const TensorView& tensor) {
  const auto size = static_cast<i64>(size_of(tensor.dtype));
  const auto start = reinterpret_cast<std::uintptr_t>(tensor.data);
  Hull hull{start, start + size};
  const auto strides = strides_of(tensor);
  for (std::size_t d = 0; d < strides.size(); ++d) {
    (strides[d] < 0 ? hull.begin : hull.end) += strides[d] * (tensor.shape[d] - 1) * size;
  }
  return hull;
}

bool share_memory(const TensorView& a, const TensorView& b) {
  const std::uintptr_t begin = std::max(hull_of(a).begin, hull_of(b).begin);
  const std::uintptr_t end = std::min(hull_of(a).end, hull_of(b).end);
  if (begin >= end) return false;
  // Elements are aligned, so two overlap exactly if they lie in one cell of the larger size.
  const std::size_t cell = std::max(size_of(a.dtype), size_of(b.dtype));
  std::vector<bool> taken((end - 1) / cell - begin / cell + 1);
  for (const TensorView* tensor : {&a, &b}) {
    const auto strided = strided_layout(*tensor, memory_order(*tensor), "A parameter");
    for (i64 i = 0, count = tensor->elements(); i < count; ++i) {
      const std::uintptr_t at = reinterpret_cast<std::uintptr_t>(tensor->data) +
                                (strided ? offset_of(*strided, i) : i) * size_of(tensor->dtype);
      const std::size_t index = at / cell - begin / cell;
      if (index >= taken.size()) continue;
      if (tensor == &a) taken[index] = true;
      if (tensor == &b && taken[index]) return true;
    }
  }
  return false;
}

}  // namespace

std::string flaw_of(const TensorView& tensor, bool any_dtype) {
  if (tensor.dtype > DType::float64 && !any_dtype) {
    return cat("is ", tensor.dtype, ", not float16, bfloat16, float32 or float64");
  }
  if (!tensor.strides.empty() && tensor.strides.size() != tensor.shape.size()) {
    return cat("has shape ", tensor.shape, " but strides ", tensor.strides);
  }
  i64 extent = 1;
  for (const i64 size : tensor.shape) {
    if (size < 0 || __builtin_mul_overflow(extent, larger<i64>(size, 1), &extent) ||
        extent > kMaxElements) {
      return cat("has shape ", tensor.shape, ": sizes must be >= 0, with at most 2^48 elements");
    }
  }
  if (tensor.elements() == 0) return {};
  if (tensor.data == nullptr) return "has elements but no memory";
  if (reinterpret_cast<std::uintptr_t>(tensor.data) % size_of(tensor.dtype) != 0) {
    return cat("does not start at a multiple of ", size_of(tensor.dtype), " bytes");
  }
  return {};
}

DimOrder row_major(std::size_t dims) {
  DimOrder order(dims);
  std::iota(order.rbegin(), order.rend(), 0);
  return order;
}

DimOrder memory_order(const TensorView& tensor) {
  DimOrder order = row_major(tensor.shape.size());
  // Where order does not matter, row-major state is what other readers expect.
  if (!tensor.strides.empty() && tensor.elements() > 0) {
    const auto spread = [&](std::size_t d) { return tensor.shape[d] > 1; };
    DimOrder sorted;
    std::copy_if(order.begin(), order.end(), std::back_inserter(sorted), spread);
    std::stable_sort(sorted.begin(), sorted.end(), [&](std::size_t a, std::size_t b) {
      return std::abs(tensor.strides[a]) < std::abs(tensor.strides[b]);
    });
    auto next = sorted.begin();
    for (auto& d : order) d = spread(d) ? *next++ : d;
  }
  return order;
}

std::vector<i64> dense_strides(const std::vector<i64>& shape, const DimOrder& order) {
  std::vector<i64> strides(shape.size());
  i64 stride = 1;
  for (const auto d : order) {
    strides[d] = stride;
    stride *= larger<i64>(shape[d], 1);
  }
  return strides;
}

std::optional<StridedLayout> strided_layout(const TensorView& tensor, const DimOrder& order,
                                            std::string_view name) {
  if (tensor.elements() <= 1) return std::nullopt;
  const auto strides = strides_of(tensor);
  StridedLayout strided{};
  for (const auto d : order) {
    if (tensor.shape[d] == 1) continue;
    const i64 last = strided.dims - 1;
    if (last >= 0 && strides[d] == strided.sizes[last] * strided.strides[last]) {
      strided.sizes[last] *= tensor.shape[d];
      continue;
    }
    require<StepError>(strided.dims < kMaxStridedDims, "'", name, "' or its gradient has shape ",
                       tensor.shape, " and strides ", strides, ", which is more than ",
                       kMaxStridedDims, " separate dimensions. Make both contiguous.");
    strided.sizes[strided.dims] = tensor.shape[d];
    strided.strides[strided.dims++] = strides[d];
  }
  if (strided.dims == 1 && strided.strides[0] == 1) return std::nullopt;
  return strided;
}

bool may_overlap_itself(const TensorView& tensor) {
  if (tensor.strides.empty() || tensor.elements() == 0) return false;
  i64 reach = 0;
  for (const auto d : memory_order(tensor)) {
    if (tensor.shape[d] == 1) continue;
    const i64 stride = std::abs(tensor.strides[d]);
    if (stride <= reach) return true;
    reach += stride * (tensor.shape[d] - 1);
  }
  return false;
}

std::optional<std::pair<std::size_t, std::size_t>> find_shared_memory(
    std::span<const TensorView* const> tensors, std::size_t written) {
  std::vector<std::pair<Hull, std::size_t>> hulls;
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    if (tensors[i]->elements() > 0) hulls.emplace_back(hull_of(*tensors[i]), i);
  }
  std::stable_sort(hulls.begin(), hulls.end(),
                   [](const auto& a, const auto& b) { return a.first.begin < b.first.begin; });
  for (auto a = hulls.begin(); a != hulls.end(); ++a) {
    for (auto b = a + 1; b != hulls.end() && b->first.begin < a->first.end; ++b) {
      if (std::min(a->second, b->second) >= written) continue;
      if (share_memory(*tensors[a->second], *tensors[b->second])) return {{a->second, b->second}};
    }
  }
  return std::nullopt;
}

}  // namespace halfstep
