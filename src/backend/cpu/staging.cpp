#include "backend/cpu/staging.h"

#include <cstring>

namespace halfstep::cpu {

Staged::Staged(const Operand& operand, std::span<const StridedLayout> layouts, i64 first, i64 count)
    : operand_(operand),
      strided_(operand.strided == kContiguous
                   ? nullptr
                   : &layouts[static_cast<std::size_t>(operand.strided)]),
      first_(first),
      count_(count),
      data_(strided_ != nullptr ? buffer_ : advanced(operand.data, first, size_of(operand.dtype))) {
  if (strided_ != nullptr) copy<false>();
}

void Staged::write_back() {
  if (strided_ != nullptr) copy<true>();
}

template <bool kBack>
void Staged::copy() {
  math::with_element(operand_.dtype, [&]<class T>(T) {
    const i64 row = strided_->sizes[0];
    const i64 stride = strided_->strides[0];
    for (i64 done = 0; done < count_;) {
      T* strided = static_cast<T*>(operand_.data) + offset_of(*strided_, first_ + done);
      const i64 length = smaller(count_ - done, row - (first_ + done) % row);
      for (i64 i = 0; i < length; ++i, ++done) {
        void* adjacent = advanced(buffer_, done, sizeof(T));
        void* element = strided + i * stride;
        std::memcpy(kBack ? element : adjacent, kBack ? adjacent : element, sizeof(T));
      }
    }
  });
}

}  // namespace halfstep::cpu
