// One 8-bit moment of a tile of groups. A group's scale needs all of its new values, so these wait
// here, in the first-level cache, and the scales of a vector's worth of groups are found at once.
#pragma once

#include "backend/cpu/pairs.h"
#include "backend/cpu/prefetch.h"
#include "math/low_precision.h"

namespace halfstep::cpu {
namespace {

using math::kGroup;
constexpr i64 kGroups = 64;
constexpr i64 kTile = kGroups * kGroup;
constexpr i64 kPairsInGroup = kGroup / kPair;

/// The even or the odd lanes of two vectors, within each 16 bytes, which is the cheapest shuffle.
template <int kFirst>
struct EveryOtherWord {
  static constexpr int lane(int i) { return i / 4 * 4 + i % 2 * 2 + kFirst + i % 4 / 2 * kWidth; }
};

/// The even or the odd runs of 16 bytes.
template <int kFirst>
struct EveryOtherRun {
  static constexpr int lane(int i) { return (i / 4 * 2 + kFirst) * 4 + i % 4; }
};

/// Halves the lanes of `kCount` vectors by taking maxima, until one vector holds what is left of
/// each. For kWidth vectors that is a word each, in order.
template <int kCount>
HALFSTEP_INLINE Halves fold_largest(const Halves* vectors) {
  if constexpr (kCount == 1) {
    return *vectors;
  } else {
    const auto a = bit_cast<Floats>(fold_largest<kCount / 2>(vectors));
    const auto b = bit_cast<Floats>(fold_largest<kCount / 2>(vectors + kCount / 2));
    using Even = std::conditional_t<kCount <= 4, EveryOtherWord<0>, EveryOtherRun<0>>;
    using Odd = std::conditional_t<kCount <= 4, EveryOtherWord<1>, EveryOtherRun<1>>;
    return larger(bit_cast<Halves>(picked<Even>(a, b, AllLanes{})),
                  bit_cast<Halves>(picked<Odd>(a, b, AllLanes{})));
  }
}

class CodeTile {
 public:
  /// Takes the scales of a tile's `groups`.
  void open(const u16* scales, i64 groups) {
    prefetch(scales, 2 * kGroups, kGroups);
    u16 padded[kGroups];
    if (groups < kGroups) {
      __builtin_memset(padded, 0, sizeof padded);
      scales = static_cast<u16*>(__builtin_memcpy(padded, scales, groups * sizeof(u16)));
      // The last vector of groups is folded whole.
      for (i64 g = groups; g % kWidth != 0; ++g) largest_[g] = Halves{};
    }
    for (i64 g = 0; g < groups; g += kWidth) {
      const Words scale = Vector::load_signed(scales + g);
      store_vector(floors_ + g, Vector::lower_halves(scale, scale));
    }
  }

  template <bool kSquare>
  __attribute__((always_inline)) Pair<Floats> load(const u8* codes, i64 group, i64 pair) const {
    const u8* at = codes + group * kGroup + pair * kPair;
    const Halves code = kSquare ? Vector::load_bytes(at) : Vector::load_signed_bytes(at);
    return widen(math::Code<kSquare>::decode(code, floor_of(group)));
  }

  /// Keeps the new values of a group, which `round_code` has rounded.
  template <bool kSquare>
  __attribute__((always_inline)) void keep(const Halves (&rounded)[kPairsInGroup], i64 group) {
    Halves largest = math::Code<kSquare>::magnitude(rounded[0]);
#pragma GCC unroll 4
    for (i64 pair = 0; pair < kPairsInGroup; ++pair) {
      rounded_[group * kPairsInGroup + pair] = rounded[pair];
      largest = larger(largest, math::Code<kSquare>::magnitude(rounded[pair]));
    }
    largest_[group] = largest;
  }

  /// Writes the new scales of `groups`, and the codes of an even number of groups.
  template <bool kSquare>
  __attribute__((noinline)) void close(u8* codes, u16* scales, i64 groups) {
    using Code = math::Code<kSquare>;
    u16 padded[kGroups];
    u16* found = groups < kGroups ? padded : scales;
    for (i64 g = 0; g < groups; g += kWidth) {
      const auto two = bit_cast<Words>(fold_largest<kWidth>(largest_ + g));
      const Halves floor =
          Code::floor_for(larger(Vector::upper_halves(two, two), Vector::lower_halves(two, two)));
      Vector::store_upper(found + g, bit_cast<Words>(floor));
      store_vector(floors_ + g, math::zero_for(floor));
    }
    if (found == padded) __builtin_memcpy(scales, padded, groups * sizeof(u16));
    for (i64 g = 0; g < groups; g += 2) {
      const auto code = [&](i64 pair) __attribute__((always_inline)) {
        return Code::encode(rounded_[g * kPairsInGroup + pair], floor_of(g + pair / kPairsInGroup));
      };
#pragma GCC unroll 4
      for (i64 pair = 0; pair < 2 * kPairsInGroup; pair += 2) {
        Vector::store_bytes(codes + g * kGroup + pair * kPair, code(pair), code(pair + 1));
      }
    }
  }

 private:
  [[nodiscard]] __attribute__((always_inline)) Halves floor_of(i64 group) const {
    return bit_cast<Halves>(Words{} + floors_[group]);
  }

  Halves rounded_[kTile / kPair];
  Halves largest_[kGroups];  // Each group's largest magnitude in each lane.
  u32 floors_[kGroups];      // Each twice, since a word is broadcast by the load itself.
};

}  // namespace
}  // namespace halfstep::cpu
