// The list of all formulas. A line here gives a rule every back end, ZeRO and checkpoints.
#pragma once

#include "math/rules/adam.h"
#include "math/rules/ademamix.h"
#include "math/rules/lion.h"
#include "math/rules/muon.h"
#include "math/rules/schedule_free.h"
#include "math/rules/sgd.h"

namespace halfstep::math {

/// The caller makes the update. The optimizer only checks and compares these settings.
struct External : Formula {
  static constexpr const char* kRule = "external";
  static constexpr Setting kSettings[] = {learning_rate(0), weight_decay(0), kMaximize};
  static constexpr StateSlot kState[] = {{""}};
  static constexpr int kMoments = 0;
  static constexpr UpdateTraits kUpdate{
      .fused = false, .whole_tensors = true, .whole_master = true};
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

/// A rule's formulas stand together, and the first that suits is taken.
using Formulas = FormulaList<Adam<false, false>,  //
                             Adam<true, false>,   //
                             Adam<true, true>,    //
                             Sgd<false>,          //
                             Sgd<true>,           //
                             Lion,                //
                             AdEMAMix,            //
                             Muon,                //
                             ScheduleFree,        //
                             External>;

/// The formula of segments that the step's own pass does not update.
inline constexpr int kExternalFormula = Formulas::kCount - 1;

}  // namespace halfstep::math
