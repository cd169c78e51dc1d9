// Says where two images of the same arrays differ, for the self-test's error.
#pragma once

#include <cstring>
#include <span>
#include <string>

#include "core/portable.h"
#include "core/text.h"

namespace halfstep::cuda {

/// An array within an image.
struct NamedArray {
  std::string name;
  std::size_t offset;
  std::size_t element_size;
  i64 count;
};

/// Describes the first element that differs. Empty if the images are equal.
inline std::string first_difference(std::span<const NamedArray> arrays, std::span<const char> gpu,
                                    std::span<const char> cpu) {
  if (std::memcmp(gpu.data(), cpu.data(), cpu.size()) == 0) return {};
  for (const NamedArray& array : arrays) {
    const auto bits_at = [&](std::span<const char> image, i64 i) {
      u64 bits = 0;
      std::memcpy(&bits, &image[array.offset + i * array.element_size], array.element_size);
      return bits;
    };
    i64 first = 0;
    i64 wrong = 0;
    for (i64 i = 0; i < array.count; ++i) {
      if (bits_at(gpu, i) != bits_at(cpu, i) && wrong++ == 0) first = i;
    }
    if (wrong == 0) continue;
    const auto hex = [&](std::span<const char> image) {
      return to_hex(bits_at(image, first)).substr(2 * (sizeof(u64) - array.element_size));
    };
    return cat("element ", first, " of ", array.name, " has the bits 0x", hex(gpu),
               " on the GPU and 0x", hex(cpu), " on the CPU (", wrong, " of ", array.count,
               " elements differ)");
  }
  return "the GPU wrote between the tensors";
}

}  // namespace halfstep::cuda
