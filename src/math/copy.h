// Copies from one floating type to another.
#pragma once

#include <type_traits>

#include "math/elementwise.h"
#include "math/master.h"

namespace halfstep::math {

enum class Copy : std::uint8_t {
  scaled,        ///< Times a factor, and rounded to nearest.
  to_weights,    ///< From float32 masters to 16-bit weights.
  from_weights,  ///< From 16-bit weights to masters, for the weights that were edited.
};

template <class To, class From>
using CopyReal = std::conditional_t<sizeof(To) == 8 || sizeof(From) == 8, double, float>;

/// `F` holds one or more `CopyReal`.
template <Copy kHow, class F, class To, class From, class Real>
HALFSTEP_INLINE void copy_at(To* to, const From* from, const Factor<Real>& factor) {
  using L = Lanes<F>;
  if constexpr (kHow == Copy::to_weights) {
    WholeMaster<To>::store_weight(to, L::load(from));
  } else if constexpr (kHow == Copy::from_weights) {
    // Edits are rare, and memory that is not written need not be written back.
    // Bits are compared, or the sign of a zero would depend on its neighbours in the vector.
    using U = typename L::Bits;
    const F master = WholeMaster<From>::template load<F>(from, to);
    const F edited = bit_cast<U>(master) == bit_cast<U>(L::load(to)) ? F{} : F{} + 1.0F;
    if (L::any_beyond(edited, 0)) L::store(to, master);
  } else if constexpr (std::is_same_v<F, double> && sizeof(To) < 8) {
    Lanes<float>::store(to, static_cast<float>(times(L::load(from), factor)));
  } else {
    L::store(to, times(L::load(from), factor));
  }
}

/// Calls `visit(how, To, From)` with `how` as a type, if that copy exists.
template <class Visit>
HALFSTEP_INLINE void with_copy(Copy how, DType to, DType from, const Visit& visit) {
  with_element(to, [&]<class To>(To target) {
    with_element(from, [&]<class From>(From source) {
      if (how == Copy::scaled) visit(std::integral_constant<Copy, Copy::scaled>{}, target, source);
      if constexpr (sizeof(To) == 2 && sizeof(From) == 4) {
        using How = std::integral_constant<Copy, Copy::to_weights>;
        if (how == How::value) visit(How{}, target, source);
      } else if constexpr (sizeof(To) == 4 && sizeof(From) == 2) {
        using How = std::integral_constant<Copy, Copy::from_weights>;
        if (how == How::value) visit(How{}, target, source);
      }
    });
  });
}

}  // namespace halfstep::math
