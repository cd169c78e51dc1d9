// Detects spikes of the gradient norm against its usual scatter.
#pragma once

#include <halfstep/options.h>

#include "math/norm.h"

namespace halfstep::math {

inline constexpr i32 kMostRecentNorms = 1024;

/// The norms of the last steps that were taken, in the back end's memory.
struct NormHistory {
  double norms[kMostRecentNorms] = {};  ///< A ring buffer.
  i32 next = 0;
  i32 count = 0;
  i64 spikes = 0;            ///< Spikes skipped in a row.
  double limit = kInfinity;  ///< A norm past this is a spike.
};

/// The norm `age` steps before the newest.
HALFSTEP_INLINE double& norm_at(NormHistory& history, i32 age) {
  return history.norms[(history.next + kMostRecentNorms - 1 - age) % kMostRecentNorms];
}

HALFSTEP_INLINE double mean_norm(NormHistory& history) {
  double sum = 0;
  for (i32 age = 0; age < history.count; ++age) sum += norm_at(history, age);
  return sum / history.count;
}

/// Adds a norm. Sums run by age, so the limit does not depend on a resumed run's place in the ring.
HALFSTEP_INLINE void remember_norm(const SpikeGuard& guard, NormHistory& history, double norm) {
  history.norms[history.next] = norm;
  history.next = (history.next + 1) % kMostRecentNorms;
  history.count = smaller(history.count + 1, static_cast<i32>(guard.window));
  if (history.count < guard.armed_after) return;
  const double mean = mean_norm(history);
  double squares = 0;
  for (i32 age = 0; age < history.count; ++age) {
    const double distance = norm_at(history, age) - mean;
    squares += distance * distance;
  }
  const double deviation = Lanes<double>::sqrt(squares / (history.count - 1));
  history.limit = larger(mean + guard.sigmas * deviation, mean * guard.min_ratio);
}

/// The limit for the coming step: infinite once `patience` spikes in a row have been skipped.
HALFSTEP_INLINE double limit_in_force(const SpikeGuard& guard, const NormHistory& history) {
  return history.spikes < guard.patience ? history.limit : kInfinity;
}

HALFSTEP_INLINE void accept_norm(const SpikeGuard& guard, NormHistory& history, double norm) {
  history.spikes = 0;
  if (norm == 0) return;  // A zero norm says nothing about the level.
  if (norm > history.limit) {
    // The level has changed for good. Moving the window up to it keeps the guard armed.
    const double factor = norm / mean_norm(history);
    for (i32 age = 0; age < history.count; ++age) norm_at(history, age) *= factor;
  }
  remember_norm(guard, history, norm);
}

}  // namespace halfstep::math
