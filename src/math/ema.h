// The exponential moving average of the masters.
#pragma once

#include "math/rule.h"

namespace halfstep::math {

/// The name of the average in state dicts and checkpoints.
inline constexpr const char* kAverage = "ema_weight";

/// How far the average moves toward the master in step `taken`, counted from 1.
HALFSTEP_INLINE double ema_rate(const Ema& ema, i64 taken) {
  if (taken % ema.every != 0) return 0;
  const i64 update = taken / ema.every;
  return larger(1 - ema.decay, ema.warmup ? 9 / (10 + static_cast<double>(update)) : 0.0);
}

/// A float32 decay of 0.9999 would keep only three digits of its distance from 1.
template <class F, class Real>
HALFSTEP_INLINE F next_average(F average, F master, Real rate) {
  return flushed<true, Real>(multiply_add(master - average, rate, average));
}

}  // namespace halfstep::math
