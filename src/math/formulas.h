// The list of all formulas. A line here gives a rule every back end, ZeRO and checkpoints.
#pragma once

#include "math/rules/adam.h"
#include "math/rules/lion.h"
#include "math/rules/sgd.h"

namespace halfstep::math {

/// The caller makes the update.
struct External : Formula {
  static constexpr const char* kRule = "external";
  static constexpr int kMoments = 0;
  static constexpr const char* kNames[] = {""};
  static constexpr bool kUpdates = false;
};

template <class... All>
struct FormulaList {
  static constexpr int kCount = sizeof...(All);

  /// Calls `visit` with each formula and its number.
  template <class Visit>
  static constexpr void for_each(const Visit& visit) {
    int number = 0;
    (visit(All{}, number++), ...);
  }
};

/// The first that suits is taken.
using Formulas = FormulaList<Adam<false, false>,  //
                             Adam<true, false>,   //
                             Adam<true, true>,    //
                             Sgd<false>,          //
                             Sgd<true>,           //
                             Lion,                //
                             External>;

}  // namespace halfstep::math
