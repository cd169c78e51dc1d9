// The element types that safetensors names, and operations on contiguous elements in host memory.
#pragma once

#include <halfstep/tensor.h>

#include <optional>
#include <string_view>

#include "core/portable.h"
#include "math/rule_table.h"

namespace halfstep::checkpoint {

struct ElementType {
  std::string_view name;
  DType carrier;  ///< A DType of the same size; for the four weight types, the type itself.
  bool converts;  ///< Whether this is one of the four weight types.

  [[nodiscard]] std::size_t size() const { return size_of(carrier); }
  bool operator==(const ElementType&) const = default;
};

std::optional<ElementType> element_type(std::string_view name);
ElementType element_type(DType dtype);

/// The fingerprint of elements whose indices in the unsplit tensor start at `index`.
u64 fingerprint_of(const void* data, const ElementType& type, i64 count, i64 index);

/// A 16-bit weight's extra state, if it has any.
struct Rest {
  void* data = nullptr;
  DType dtype = DType::int16;

  [[nodiscard]] bool whole() const { return dtype == DType::float32; }
  [[nodiscard]] Rest from(i64 element) const;
};

/// Rounds as a step does. For a 16-bit `to`, the bits that are lost go to `rest`.
void convert(const void* source, DType from, i64 count, void* target, DType to, const Rest& rest);

}  // namespace halfstep::checkpoint
