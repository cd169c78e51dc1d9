// Lets the kernels, which want adjacent elements, work on tensors with other strides.
#pragma once

#include <span>

#include "backend/work.h"
#include "math/norm.h"

namespace halfstep::cpu {

/// A range of an operand as contiguous elements: in place, or else a copy of at most one block.
class Staged {
 public:
  Staged(const Operand& operand, std::span<const StridedLayout> layouts, i64 first, i64 count);
  Staged(const Staged&) = delete;
  Staged& operator=(const Staged&) = delete;

  [[nodiscard]] void* data() const { return data_; }
  void write_back();

 private:
  template <bool kBack>
  void copy();

  const Operand& operand_;
  const StridedLayout* strided_;
  i64 first_;
  i64 count_;
  void* data_;
  alignas(64) unsigned char buffer_[math::kBlock * sizeof(double)];
};

/// `base` moved on by `elements` of `size` bytes. Null stays null.
inline void* advanced(void* base, i64 elements, std::size_t size) {
  return base == nullptr ? nullptr : static_cast<char*>(base) + elements * static_cast<i64>(size);
}

}  // namespace halfstep::cpu
