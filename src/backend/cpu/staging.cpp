#include "backend/cpu/staging.h"

#include <cstring>

namespace halfstep::cpu {

Staged::Staged(const Operand& operand, std::span<const Walk> walks, i64 first, i64 count)
    : operand_(operand),
      walk_(operand.walk == kNoWalk ? nullptr : &walks[static_cast<std::size_t>(operand.walk)]),
      first_(first),
      count_(count),
      data_(walk_ != nullptr ? buffer_ : advanced(operand.data, first, size_of(operand.dtype))) {
  if (walk_ != nullptr) copy<false>();
}

void Staged::write_back() {
  if (walk_ != nullptr) copy<true>();
}

template <bool kBack>
void Staged::copy() {
  math::with_element(operand_.dtype, [&]<class T>(T) {
    const i64 row = walk_->sizes[0];
    const i64 stride = walk_->strides[0];
    for (i64 done = 0; done < count_;) {
      T* strided = static_cast<T*>(operand_.data) + offset_of(*walk_, first_ + done);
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
