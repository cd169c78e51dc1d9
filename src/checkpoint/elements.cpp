#include "checkpoint/elements.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "backend/cpu/cpu_backend.h"
#include "backend/cpu/staging.h"
#include "math/elementwise.h"

namespace halfstep::checkpoint {
namespace {

// The first six are in the order of DType.
constexpr std::array<ElementType, 19> kTypes{{
    {"F16", DType::float16, true},        {"BF16", DType::bfloat16, true},
    {"F32", DType::float32, true},        {"F64", DType::float64, true},
    {"I16", DType::bfloat16, false},      {"U8", DType::uint8, false},
    {"BOOL", DType::uint8, false},        {"I8", DType::uint8, false},
    {"F8_E4M3", DType::uint8, false},     {"F8_E5M2", DType::uint8, false},
    {"F8_E4M3FNUZ", DType::uint8, false}, {"F8_E5M2FNUZ", DType::uint8, false},
    {"F8_E8M0", DType::uint8, false},     {"U16", DType::bfloat16, false},
    {"I32", DType::float32, false},       {"U32", DType::float32, false},
    {"I64", DType::float64, false},       {"U64", DType::float64, false},
    {"C64", DType::float64, false},
}};

template <class Wide>
void widen(const void* source, DType from, i64 count, Wide* target) {
  math::with_element(from, [&]<class T>(T) {
    for (i64 i = 0; i < count; ++i) {
      target[i] = math::Lanes<Wide>::load(static_cast<const T*>(source) + i);
    }
  });
}

}  // namespace

std::optional<ElementType> element_type(std::string_view name) {
  const auto* found = std::ranges::find(kTypes, name, &ElementType::name);
  return found == kTypes.end() ? std::nullopt : std::optional(*found);
}

ElementType element_type(DType dtype) { return kTypes.at(static_cast<std::size_t>(dtype)); }

u64 fingerprint_of(const void* data, const ElementType& type, i64 count, i64 index) {
  const auto* bytes = static_cast<const unsigned char*>(data);
  u64 sum = 0;
  while (count > 0) {
    const i64 length = std::min(count, (i64{1} << 32) - (index & 0xFFFFFFFF));
    if (type.size() > 1) {
      sum += cpu::chosen_kernels().fingerprint({bytes, length, type.carrier}, index);
    } else {
      const u32 seed = math::seed_of(index);
      for (i64 i = 0; i < length; ++i)
        sum += math::mix(bytes[i], static_cast<u32>(index + i), seed);
    }
    bytes += length * type.size();
    index += length;
    count -= length;
  }
  return sum;
}

Rest Rest::from(i64 element) const { return {cpu::advanced(data, element, size_of(dtype)), dtype}; }

void convert(const void* source, DType from, i64 count, void* target, DType to, const Rest& rest) {
  if (from == to && rest.data == nullptr) {
    std::memcpy(target, source, count * size_of(to));
    return;
  }
  if (to == DType::float64) return widen(source, from, count, static_cast<double*>(target));
  if (to == DType::float32) return widen(source, from, count, static_cast<float*>(target));
  constexpr i64 kTile = 4096;
  std::array<float, kTile> wide;
  std::array<float, kTile> unwanted;
  for (i64 done = 0; done < count; done += kTile) {
    const i64 length = std::min(kTile, count - done);
    const void* masters = static_cast<const char*>(source) + done * size_of(from);
    if (from != DType::float32) {
      widen(masters, from, length, wide.data());
      masters = wide.data();
    }
    cpu::chosen_kernels().split(
        static_cast<const float*>(masters), length, to, cpu::advanced(target, done, size_of(to)),
        rest.data == nullptr ? unwanted.data() : rest.from(done).data, rest.whole());
  }
}

}  // namespace halfstep::checkpoint
