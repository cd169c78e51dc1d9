// From every rank's totals to the step's decision: skip or not, the multipliers, the next scale.
// It is plain data and arithmetic, so that it runs where the gradients are.
#pragma once

#include <halfstep/loss_scale.h>

#include "core/portable.h"
#include "math/norm.h"
#include "math/scale_rule.h"
#include "math/spike.h"
#include "math/tensor_stats.h"

namespace halfstep::math {

/// The state that lasts from step to step, in the back end's memory.
struct Control {
  double loss_scale = 1;  ///< The scale that the coming gradients carry.
  bool adapts = false;    ///< Whether `loss_scale` follows `dynamic`.
  LossScaleState dynamic{};
  ScaleRule rule{};
  i64 steps = 0;
  i64 hopeless_skips = 0;  ///< Consecutive skips that a lower scale cannot cure.
};

struct StepSettings {
  double max_norm;  ///< Infinite for no clipping.
  double norm_type;
  double grad_multiplier;
  i64 max_skipped_steps;
  i32 groups;
  i32 ranks;
  i32 rank;
  bool clip_per_group;
  double outer_scale = 0;  ///< Unless 0, the caller's loss scale, in place of the control block's.
  bool skips_spikes = false;
  SpikeGuard guard{};
};

HALFSTEP_INLINE double scale_carried(const StepSettings& settings, const Control& control) {
  return settings.outer_scale != 0 ? settings.outer_scale : control.loss_scale;
}

/// Why the step cannot be taken.
enum class Refusal : u32 { none, bad_lr, stale_graph, failed, unscaled, scales_differ };

/// A rank's message in the combine phase is this header, then one Totals for each group.
struct RankHeader {
  bool has_gradients = false;
  bool loss_was_scaled = true;  ///< Also true if there is no loss scale.
  bool overflowed = false;      ///< The caller reported an overflow.
  Refusal refusal = Refusal::none;
  double unscale = 0;
  double max_norm = 0;
  double spike_limit = kInfinity;
  double factor = 1;      ///< The caller's factor (>= 0) on this rank's gradients.
  double clipped_by = 1;  ///< The factor of the caller's own clipping.
};

/// Fills in the header fields that only the back end knows.
HALFSTEP_INLINE void complete(RankHeader& header, const StepSettings& settings,
                              const Control& control, const NormHistory& history) {
  header.unscale = settings.grad_multiplier / scale_carried(settings, control);
  if (settings.skips_spikes) header.spike_limit = limit_in_force(settings.guard, history);
}

HALFSTEP_INLINE i64 bytes_per_rank(const StepSettings& settings) {
  return static_cast<i64>(sizeof(RankHeader) + sizeof(Totals) * static_cast<u64>(settings.groups));
}

HALFSTEP_INLINE RankHeader* header_of(void* slots, const StepSettings& settings, i64 rank) {
  return reinterpret_cast<RankHeader*>(static_cast<char*>(slots) + rank * bytes_per_rank(settings));
}

HALFSTEP_INLINE Totals* totals_of(void* slots, const StepSettings& settings, i64 rank) {
  return reinterpret_cast<Totals*>(header_of(slots, settings, rank) + 1);
}

enum class Verdict : u32 { update, no_gradients, non_finite, spike, refused };

struct GroupDecision {
  double norm;
  double clip_coef;
  double multiplier;
  double limit;  ///< A raw gradient element past this makes the step skip.
};

struct Decision {
  Control control;  ///< The control block after this step.
  double loss_scale;
  double next_loss_scale;
  double norm;
  Verdict verdict;
  bool give_up;
  Refusal refusal;
  i32 refused_by;  ///< The lowest rank that refused.
  double unscale = 1;
  double spike_limit = kInfinity;
};

HALFSTEP_INLINE bool wants_stats(StatsDepth asked, Verdict verdict) {
  return verdict == Verdict::spike || (asked != StatsDepth::none && verdict != Verdict::refused);
}

/// Counts of the elements of one gradient that made the step skip.
struct Faults {
  u64 nans;
  u64 infs;
  u64 too_large;
};

HALFSTEP_INLINE void count_fault(Faults& faults, double element, double limit) {
  const double magnitude = Lanes<double>::abs(element);
  faults.nans += magnitude != magnitude ? 1 : 0;
  faults.infs += magnitude == kInfinity ? 1 : 0;
  faults.too_large += magnitude > limit && magnitude < kInfinity ? 1 : 0;
}

/// The largest factor of a rank with gradients. Other ranks' factors are fractions of it.
HALFSTEP_INLINE double largest_factor(void* slots, const StepSettings& settings) {
  double largest = 0;
  for (i64 rank = 0; rank < settings.ranks; ++rank) {
    const RankHeader& header = *header_of(slots, settings, rank);
    if (header.has_gradients) largest = larger(largest, header.factor);
  }
  return largest;
}

HALFSTEP_INLINE double share_of_factor(const RankHeader& header, double largest) {
  return header.factor < largest ? header.factor / largest : 1;
}

/// One group's totals over all ranks, in rank order.
HALFSTEP_INLINE Merged merge_ranks(void* slots, const StepSettings& settings, i64 group) {
  const double p = settings.norm_type;
  const double factor = largest_factor(slots, settings);
  Merged merged{};
  for (i64 rank = 0; rank < settings.ranks; ++rank) {
    const Totals& totals = totals_of(slots, settings, rank)[group];
    const double share = share_of_factor(*header_of(slots, settings, rank), factor);
    merge(merged, share == 1 ? totals : scaled_totals(totals, share, p), p);
  }
  return merged;
}

HALFSTEP_INLINE GroupDecision decide_group(const StepSettings& settings, double unscale,
                                           double norm, double global_norm) {
  constexpr double kLargestToSquare = 1.8e19;  // Just under the root of float32's largest.
  const double clipped = settings.clip_per_group ? norm : global_norm;
  const bool finite = clipped < kInfinity;
  const double clip_coef = finite ? smaller(settings.max_norm / (clipped + 1e-6), 1.0) : 1.0;
  const double multiplier = clip_coef * unscale;
  // Without a finite norm the clip is unknown, and finite elements are not to blame.
  const bool known = finite || settings.max_norm == kInfinity;
  const double limit = known ? kLargestToSquare / multiplier : kInfinity;
  return {norm, clip_coef, multiplier, smaller<double>(limit, kLargestFloat)};
}

struct Objection {
  Refusal refusal;
  i32 rank;
  bool any_gradients;
  bool overflowed = false;
  double spike_limit = kInfinity;  ///< The lowest, in case a rank loaded another history.
  double clipped_by = 1;
};

/// Combines the gathered headers. The result is the same on every rank.
HALFSTEP_INLINE Objection objection_of(void* slots, const StepSettings& settings) {
  Objection found{Refusal::none, 0, false};
  bool scaled = false;
  for (i32 rank = 0; rank < settings.ranks; ++rank) {
    const RankHeader& header = *header_of(slots, settings, rank);
    if (header.refusal != Refusal::none) return {header.refusal, rank, false};
    const RankHeader& first = *header_of(slots, settings, 0);
    if (found.rank == 0 && (header.unscale != first.unscale || header.max_norm != first.max_norm)) {
      found.refusal = Refusal::scales_differ;
      found.rank = rank;
    }
    found.any_gradients = found.any_gradients || header.has_gradients;
    found.overflowed = found.overflowed || header.overflowed;
    found.spike_limit = smaller(found.spike_limit, header.spike_limit);
    found.clipped_by = smaller(found.clipped_by, header.clipped_by);
    scaled = scaled || header.loss_was_scaled;
  }
  if (found.refusal == Refusal::none && found.any_gradients && !scaled)
    found.refusal = Refusal::unscaled;
  return found;
}

/// Moves the loss scale and the counters on. Returns whether to give up.
HALFSTEP_INLINE bool advance(Control& control, Verdict verdict, const StepSettings& settings) {
  ++control.steps;
  const bool adapts = control.adapts && settings.outer_scale == 0;
  bool give_up = false;
  if (verdict == Verdict::update || verdict == Verdict::spike) {
    control.hopeless_skips = 0;
    if (adapts && verdict == Verdict::update) after_clean_step(control.rule, control.dynamic);
  } else if (verdict == Verdict::non_finite) {
    const bool can_fall = settings.outer_scale > 1 ||
                          (adapts && control.loss_scale > larger(control.rule.min_scale, 1.0));
    control.hopeless_skips = can_fall ? 0 : control.hopeless_skips + 1;
    give_up = control.hopeless_skips >= settings.max_skipped_steps;
    if (adapts && !after_overflow(control.rule, control.dynamic)) give_up = true;
  }
  if (adapts) control.loss_scale = control.dynamic.scale;
  return give_up;
}

/// `merged` holds `merge_ranks` of each group. Fills `groups` and moves `control` and `history` on.
HALFSTEP_INLINE Decision decide(const StepSettings& settings, void* slots, const Merged* merged,
                                Control& control, NormHistory& history, GroupDecision* groups) {
  const double p = settings.norm_type;
  const double loss_scale = scale_carried(settings, control);
  const double factor = largest_factor(slots, settings);
  const double unscale = settings.grad_multiplier / loss_scale * factor;
  const double share = share_of_factor(*header_of(slots, settings, settings.rank), factor);

  Merged all{};
  for (i64 g = 0; g < settings.groups; ++g) merge(all, merged[g], p);
  const Objection objection = objection_of(slots, settings);
  const double clipped_norm = norm_of(all, p) * unscale;
  // The report and the spike guard get the norm from before the caller's own clipping.
  const double norm = clipped_norm / objection.clipped_by;
  if (objection.refusal != Refusal::none) {
    return {control,          loss_scale, loss_scale,        norm,
            Verdict::refused, false,      objection.refusal, objection.rank};
  }
  Verdict verdict = objection.any_gradients ? Verdict::update : Verdict::no_gradients;
  if (objection.overflowed) verdict = Verdict::non_finite;
  for (i64 g = 0; g < settings.groups; ++g) {
    groups[g] = decide_group(settings, unscale, norm_of(merged[g], p) * unscale, clipped_norm);
    groups[g].norm /= objection.clipped_by;
    groups[g].clip_coef *= objection.clipped_by;
    groups[g].multiplier *= share;
    if (merged[g].totals.largest_seen > magnitude_bits(groups[g].limit)) {
      verdict = Verdict::non_finite;
    }
  }
  if (verdict == Verdict::update && norm > objection.spike_limit) {
    verdict = Verdict::spike;
    ++history.spikes;
  } else if (verdict == Verdict::update && settings.skips_spikes) {
    accept_norm(settings.guard, history, norm);
  }
  const bool give_up = advance(control, verdict, settings);
  return {control,
          loss_scale,
          scale_carried(settings, control),
          norm,
          verdict,
          give_up,
          Refusal::none,
          0,
          unscale * share / objection.clipped_by,
          objection.spike_limit};
}

}  // namespace halfstep::math
