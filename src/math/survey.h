// A closer look at each tensor, which only some steps take. It informs, and never decides: so its
// sums may be made in any order.
#pragma once

#include "core/portable.h"

namespace halfstep::math {

/// `gradients` also happens unasked, in a step that is skipped as a spike.
enum class Depth : u32 { none, gradients, weights };

/// A float16 under this has three bits or fewer, and its smaller kin have become zero.
inline constexpr float kFaint = 0x1P-21F;

/// Sums over one segment. The gradient is as it came, with its loss scale.
struct Survey {
  double elements;
  double zeros;
  double faint;  ///< Not zero, but under kFaint.
  double gradient_squares;
  double weight_squares;  ///< Of the masters before the update.
  double update_squares;
};

inline constexpr double Survey::* kSurveyFields[] = {
    &Survey::elements,         &Survey::zeros,          &Survey::faint,
    &Survey::gradient_squares, &Survey::weight_squares, &Survey::update_squares};

HALFSTEP_INLINE void survey_gradient(Survey& survey, double element) {
  survey.elements += 1;
  survey.zeros += element == 0 ? 1 : 0;
  survey.faint += element != 0 && element < kFaint && element > -kFaint ? 1 : 0;
  survey.gradient_squares += element * element;
}

HALFSTEP_INLINE void survey_weight(Survey& survey, double before, double after) {
  survey.weight_squares += before * before;
  survey.update_squares += (after - before) * (after - before);
}

}  // namespace halfstep::math
