// A few pinned buffers that take turns, so that one is filled while the CPU works on another.
#pragma once

#include <halfstep/error.h>

#include <bit>
#include <vector>

#include "backend/pinned_buffer.h"

namespace halfstep::offload {

class PinnedPool {
 public:
  /// A buffer is small enough to fill the pipeline quickly, and large enough to saturate the bus.
  static constexpr i64 kMostBufferBytes = i64{8} << 20;

  PinnedPool(Device device, std::size_t count, i64 window_bytes)
      : device_(device), count_(count), most_(smaller(kMostBufferBytes, window_bytes / 8)) {}

  /// Whether a job of `bytes` could use larger buffers.
  [[nodiscard]] bool is_small_for(std::size_t bytes) const { return each_ < smaller(bytes, most_); }

  /// Call while no copy is under way.
  void grow_for(std::size_t bytes) {
    if (!is_small_for(bytes)) return;
    release();
    const std::size_t each = smaller(std::bit_ceil(bytes), most_);
    for (std::size_t i = 0; i < count_; ++i) buffers_.push_back(make_pinned_buffer(device_, each));
    each_ = each;
  }

  void release() {
    each_ = 0;
    buffers_.clear();
  }

  [[nodiscard]] PinnedBuffer& operator[](std::size_t turn) { return *buffers_[turn % count_]; }
  [[nodiscard]] std::size_t buffer_bytes() const { return each_; }
  [[nodiscard]] std::size_t bytes() const { return each_ * count_; }

  /// Runs `copy`. If that throws, no copy is left that could touch a tensor that the caller frees.
  template <class Copy>
  void use(const Copy& copy) {
    try {
      copy();
    } catch (...) {
      for (const auto& buffer : buffers_) {
        try {
          buffer->wait_on_host();
        } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the first error is the cause.
        }
      }
      throw;
    }
  }

 private:
  Device device_;
  std::size_t count_;
  std::size_t most_;
  std::size_t each_ = 0;
  std::vector<std::unique_ptr<PinnedBuffer>> buffers_;
};

}  // namespace halfstep::offload
