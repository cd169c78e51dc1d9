// Two vectors' worth of elements, as the even ones and the odd ones. In that order, a register of
// bfloat16s becomes floats by a shift and a mask, with no shuffle.
#pragma once

#include <utility>

#include HALFSTEP_VECTOR_HEADER

namespace halfstep::cpu {
namespace {

using Vector = math::Lanes<Floats>;

constexpr i64 kPair = i64{2} * kWidth;

template <class V>
struct Pair {
  V at[2];
};

/// Lane i of the result is lane `Pick::lane(i)` of `a` and `b` laid end to end.
template <class Pick, int... kLane>
HALFSTEP_INLINE Floats picked(Floats a, Floats b, std::integer_sequence<int, kLane...> /*lanes*/) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, Pick::lane(kLane)...);
#else
  return __builtin_shuffle(a, b, Ints{Pick::lane(kLane)...});
#endif
}

template <int kFirst>
struct EveryOther {
  static constexpr int lane(int i) { return kFirst + 2 * i; }
};

template <int kFirst>
struct InTurn {
  static constexpr int lane(int i) { return kFirst + i / 2 + i % 2 * kWidth; }
};

using AllLanes = std::make_integer_sequence<int, kWidth>;

HALFSTEP_INLINE Pair<Floats> widen(Halves bfloats) {
  const auto words = bit_cast<Words>(bfloats);
  return {bit_cast<Floats>(words << 16), bit_cast<Floats>(words & 0xFFFF0000U)};
}

HALFSTEP_INLINE Pair<Floats> load_pair(const math::BFloat* p) {
  return widen(load_vector<Halves>(p));
}

HALFSTEP_INLINE Pair<Floats> load_pair(const float* p) {
  const auto a = load_vector<Floats>(p);
  const auto b = load_vector<Floats>(p + kWidth);
  return {picked<EveryOther<0>>(a, b, AllLanes{}), picked<EveryOther<1>>(a, b, AllLanes{})};
}

/// Interleaves the even and odd elements back into two vectors in memory order.
HALFSTEP_INLINE Pair<Floats> in_order(const Pair<Floats>& x) {
  return {picked<InTurn<0>>(x.at[0], x.at[1], AllLanes{}),
          picked<InTurn<kWidth / 2>>(x.at[0], x.at[1], AllLanes{})};
}

}  // namespace
}  // namespace halfstep::cpu
