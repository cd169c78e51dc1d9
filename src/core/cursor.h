// Several arrays in one allocation.
#pragma once

#include <cstddef>

namespace halfstep {

/// Hands out offsets, each on a cache line of its own.
class Cursor {
 public:
  static constexpr std::size_t kAlignment = 64;

  Cursor() = default;
  /// `alignment` takes the place of a cache line.
  explicit Cursor(std::size_t alignment) : alignment_(alignment) {}

  /// Even an empty array gets an address of its own, or torch.save would take it for an alias.
  std::size_t take(std::size_t bytes) {
    const std::size_t start = end_;
    end_ += bytes == 0 ? alignment_ : (bytes + alignment_ - 1) / alignment_ * alignment_;
    return start;
  }
  [[nodiscard]] std::size_t end() const { return end_; }

 private:
  std::size_t alignment_ = kAlignment;
  std::size_t end_ = 0;
};

template <class T>
T* at_offset(void* base, std::size_t bytes) {
  return reinterpret_cast<T*>(static_cast<char*>(base) + bytes);
}

}  // namespace halfstep
