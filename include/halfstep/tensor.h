// Views of the caller's memory. halfstep never copies or casts them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

namespace halfstep {

/// Weights and gradients have one of the first four types. The others serve state and messages.
enum class DType : std::uint8_t { float16, bfloat16, float32, float64, int16, uint8 };

/// The bytes in one element.
std::size_t size_of(DType dtype);
std::string to_string(DType dtype);

enum class DeviceType : std::uint8_t { cpu, cuda };

struct Device {
  DeviceType type = DeviceType::cpu;
  int index = 0;

  bool operator==(const Device&) const = default;
};

std::string to_string(Device device);

/// A tensor that someone else owns. `data` must be aligned to one element.
struct TensorView {
  void* data = nullptr;
  DType dtype = DType::float32;
  std::vector<std::int64_t> shape{};    ///< Empty for a scalar.
  std::vector<std::int64_t> strides{};  ///< In elements. Empty means row-major without gaps.
  Device device{};

  [[nodiscard]] std::int64_t elements() const;
  [[nodiscard]] std::size_t bytes() const;
  bool operator==(const TensorView&) const = default;
};

/// A tensor that halfstep allocated. Its memory lives as long as any copy of `owner`.
struct Tensor : TensorView {
  std::shared_ptr<void> owner{};
};

/// Round to the nearest 16-bit value, ties to even, and give its bits.
std::uint16_t to_float16(float value);
std::uint16_t to_bfloat16(float value);

/// Widen the bits of a 16-bit value, exactly.
float from_float16(std::uint16_t bits);
float from_bfloat16(std::uint16_t bits);

}  // namespace halfstep
