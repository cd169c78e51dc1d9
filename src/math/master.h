// How a weight and its extra state make up the master, for each type of weight.
// Zeroed extra state always means that the master equals the weight.
#pragma once

#include <type_traits>

#include "core/portable.h"
#include "math/lanes.h"

namespace halfstep::math {

/// Finite values past `limit` become `limit`, with their sign. NaNs become one and the same NaN.
template <class F>
HALFSTEP_INLINE F saturate(F x, float limit) {
  using U = typename Lanes<F>::Bits;
  if (__builtin_expect(!Lanes<F>::any_beyond(x, limit), 1)) return x;
  const U sign = bit_cast<U>(x) & kSignBit;
  const U magnitude = bit_cast<U>(x) ^ sign;
  const U top = U{} + bit_cast<u32>(limit);
  const U kept = (magnitude == kInfBits ? magnitude : smaller<U>(magnitude, top)) | sign;
  return bit_cast<F>(magnitude > kInfBits ? U{} + kQuietNanBits : kept);
}

/// float32 and float64 weights are their own masters.
template <class Weight>
struct Master {
  using Real = Weight;
  using Extra = Weight;
  static constexpr bool kHasExtra = false;

  template <class F>
  HALFSTEP_INLINE F load(const Weight* weight, const Extra* /*none*/) {
    return Lanes<F>::load(weight);
  }
  template <class F>
  HALFSTEP_INLINE void store(Weight* weight, Extra* /*none*/, F master) {
    Lanes<F>::store(weight, master);
  }
};

/// The weight is the master rounded half away from zero, so that what is left fits an int16.
template <>
struct Master<BFloat> {
  using Real = float;
  using Extra = u16;
  static constexpr bool kHasExtra = true;

  /// `remainder` is sign-extended.
  template <class F, class U>
  HALFSTEP_INLINE F joined(F weight, U remainder) {
    // A weight that the user set to zero or infinity drops its remainder, which could make NaN.
    return bit_cast<F>(bit_cast<U>(weight) + (weight + weight == weight ? U{} : remainder));
  }
  /// The master's bits. The lower half is the remainder; plus kHalfway, the upper is the weight.
  template <class F>
  HALFSTEP_INLINE auto bits_of(F master) {
    constexpr float kLargestThatRoundsFinite = 0x1.fefffeP127F;
    return bit_cast<typename Lanes<F>::Bits>(saturate(master, kLargestThatRoundsFinite));
  }
  static constexpr u32 kHalfway = 0x8000U;

  template <class F>
  HALFSTEP_INLINE F load(const BFloat* weight, const u16* remainder) {
    return joined(Lanes<F>::load(weight), Lanes<F>::load_signed(remainder));
  }
  template <class F>
  HALFSTEP_INLINE void store(BFloat* weight, u16* remainder, F master) {
    const auto bits = bits_of(master);
    Lanes<F>::store_halves(weight, bits + kHalfway, remainder, bits);
  }
};

/// The master is a separate array. If it does not round to the weight, the edited weight wins.
template <class Weight>
struct WholeMaster {
  using Real = float;
  using Extra = float;
  static constexpr bool kHasExtra = true;
  static constexpr bool kHalf = std::is_same_v<Weight, Half>;
  static constexpr float kLargest = kHalf ? kLargestHalf : kLargestBFloat;

  template <class F>
  HALFSTEP_INLINE F load(const Weight* weight, const float* kept) {
    using U = typename Lanes<F>::Bits;
    const F present = Lanes<F>::load(weight);
    const F master = Lanes<F>::load(kept);
    const F within = saturate(master, kLargest);
    const U expected =
        kHalf ? bit_cast<U>(Lanes<F>::through_half(within)) : narrow_to_bfloat<U>(within);
    return expected == bit_cast<U>(present) ? master : present;
  }
  template <class F>
  HALFSTEP_INLINE void store_weight(Weight* weight, F master) {
    Lanes<F>::store(weight, saturate(master, kLargest));
  }
  template <class F>
  HALFSTEP_INLINE void store(Weight* weight, float* kept, F master) {
    Lanes<F>::store(kept, master);
    store_weight(weight, master);
  }
};

template <>
struct Master<Half> : WholeMaster<Half> {};

/// Calls `visit` with a weight of this type and its kind of master. `whole` gives bfloat16 a
/// float32 array too, for a wrapped optimizer's update.
template <class Visit>
HALFSTEP_INLINE void with_master(DType dtype, bool whole, const Visit& visit) {
  if (whole && dtype == DType::bfloat16) return visit(BFloat{}, WholeMaster<BFloat>{});
  with_element(dtype, [&]<class Weight>(Weight weight) { visit(weight, Master<Weight>{}); });
}

/// One master, from its weight and element `i` of `extra`. With no `extra` it is the weight.
template <class M, class Weight>
HALFSTEP_INLINE auto master_at(const Weight* weight, const void* extra, i64 i) {
  using Real = typename M::Real;
  if (extra == nullptr) return Lanes<Real>::load(weight);
  return M::template load<Real>(weight, static_cast<const typename M::Extra*>(extra) + i);
}

}  // namespace halfstep::math
