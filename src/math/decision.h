// From every rank's totals to the step's decision: skip or not, the multipliers, the next scale.
// It is plain data and arithmetic, so that it runs where the gradients are.
#pragma once

#include <halfstep/loss_scale.h>

#include "core/portable.h"
#include "math/ema.h"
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
  i64 ema_steps = 0;
  double ema_rate = 0;  ///< That of the last step. 0 leaves the averages alone.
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
  bool averages = false;
  Ema ema{};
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

inline constexpr i32 kNoRank = 0x7FFFFFFF;

/// What the headers of some ranks say together. They may be joined in any order, and twice.
struct HeaderSummary {
  double factor;       ///< The largest of a rank with gradients. Others are fractions of it.
  double spike_limit;  ///< The lowest, in case a rank loaded another history.
  double clipped_by;
  i32 refusing;   ///< The lowest rank that refuses the step, or kNoRank.
  i32 differing;  ///< The lowest rank whose scales differ from rank 0's, or kNoRank.
  bool any_gradients;
  bool any_overflowed;
  bool any_scaled;
};

HALFSTEP_INLINE HeaderSummary summary_of(void* slots, const StepSettings& settings, i32 rank) {
  const RankHeader header = *header_of(slots, settings, rank);
  const RankHeader& first = *header_of(slots, settings, 0);
  const bool differs = header.unscale != first.unscale || header.max_norm != first.max_norm;
  return {header.has_gradients ? header.factor : 0,
          header.spike_limit,
          header.clipped_by,
          header.refusal != Refusal::none ? rank : kNoRank,
          differs ? rank : kNoRank,
          header.has_gradients,
          header.overflowed,
          header.loss_was_scaled};
}

HALFSTEP_INLINE HeaderSummary joined(const HeaderSummary& a, const HeaderSummary& b) {
  return {magnitude_bits(a.factor) > magnitude_bits(b.factor) ? a.factor : b.factor,
          smaller(a.spike_limit, b.spike_limit),
          smaller(a.clipped_by, b.clipped_by),
          smaller(a.refusing, b.refusing),
          smaller(a.differing, b.differing),
          a.any_gradients || b.any_gradients,
          a.any_overflowed || b.any_overflowed,
          a.any_scaled || b.any_scaled};
}

HALFSTEP_INLINE HeaderSummary summary_of_all(void* slots, const StepSettings& settings) {
  HeaderSummary summary = summary_of(slots, settings, 0);
  for (i32 rank = 1; rank < settings.ranks; ++rank) {
    summary = joined(summary, summary_of(slots, settings, rank));
  }
  return summary;
}

HALFSTEP_INLINE double share_of_factor(const RankHeader& header, double largest) {
  return header.factor < largest ? header.factor / largest : 1;
}

/// One rank's totals of one group, times that rank's share of the largest `factor`.
HALFSTEP_INLINE Totals weighted_totals(void* slots, const StepSettings& settings, double factor,
                                       i64 rank, i64 group) {
  const Totals& totals = totals_of(slots, settings, rank)[group];
  const double share = share_of_factor(*header_of(slots, settings, rank), factor);
  return share == 1 ? totals : scaled_totals(totals, share, settings.norm_type);
}

/// One group's totals over all ranks, in rank order.
HALFSTEP_INLINE Merged merge_ranks(void* slots, const StepSettings& settings, double factor,
                                   i64 group) {
  Merged merged{};
  for (i64 rank = 0; rank < settings.ranks; ++rank) {
    merge(merged, weighted_totals(slots, settings, factor, rank, group), settings.norm_type);
  }
  return merged;
}

/// All groups' totals, in group order.
HALFSTEP_INLINE Merged merge_groups(const StepSettings& settings, const Merged* merged) {
  Merged all{};
  for (i64 g = 0; g < settings.groups; ++g) merge(all, merged[g], settings.norm_type);
  return all;
}

/// What the decisions of all groups rest on.
struct Findings {
  HeaderSummary headers;
  Refusal refusal;
  i32 refused_by;
  double loss_scale;
  double unscale;
  double share;         ///< This rank's share of the largest factor.
  double clipped_norm;  ///< The norm after the caller's own clipping.
};

/// `all` holds `merge_groups`.
HALFSTEP_INLINE Findings findings_of(const StepSettings& settings, void* slots,
                                     const HeaderSummary& headers, const Merged& all,
                                     const Control& control) {
  Findings found{headers, Refusal::none, 0, scale_carried(settings, control), 0, 0, 0};
  found.unscale = settings.grad_multiplier / found.loss_scale * headers.factor;
  found.share = share_of_factor(*header_of(slots, settings, settings.rank), headers.factor);
  found.clipped_norm = norm_of(all, settings.norm_type) * found.unscale;
  if (headers.refusing != kNoRank) {
    found.refusal = header_of(slots, settings, headers.refusing)->refusal;
    found.refused_by = headers.refusing;
  } else if (headers.differing != kNoRank) {
    found.refusal = Refusal::scales_differ;
    found.refused_by = headers.differing;
  } else if (headers.any_gradients && !headers.any_scaled) {
    found.refusal = Refusal::unscaled;
  }
  return found;
}

/// `merged` holds the group's `merge_ranks`.
HALFSTEP_INLINE GroupDecision decide_group(const StepSettings& settings, const Findings& found,
                                           const Merged& merged) {
  constexpr double kLargestToSquare = 1.8e19;  // Just under the root of float32's largest.
  const double norm = norm_of(merged, settings.norm_type) * found.unscale;
  const double clipped = settings.clip_per_group ? norm : found.clipped_norm;
  const bool finite = clipped < kInfinity;
  const double clip_coef = finite ? smaller(settings.max_norm / (clipped + 1e-6), 1.0) : 1.0;
  const double multiplier = clip_coef * found.unscale;
  // Without a finite norm the clip is unknown, and finite elements are not to blame.
  const bool known = finite || settings.max_norm == kInfinity;
  const double limit = known ? kLargestToSquare / multiplier : kInfinity;
  return {norm / found.headers.clipped_by, clip_coef * found.headers.clipped_by,
          multiplier * found.share, smaller<double>(limit, kLargestFloat)};
}

HALFSTEP_INLINE bool is_past_limit(const Merged& merged, const GroupDecision& group) {
  return merged.totals.largest_seen > magnitude_bits(group.limit);
}

/// Moves the loss scale and the counters on. Returns whether to give up.
HALFSTEP_INLINE bool advance(Control& control, Verdict verdict, const StepSettings& settings) {
  ++control.steps;
  const bool adapts = control.adapts && settings.outer_scale == 0;
  bool give_up = false;
  if (verdict == Verdict::update && settings.averages)
    control.ema_rate = ema_rate(settings.ema, ++control.ema_steps);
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

/// Moves `control` and `history` on. `past_limit` is whether any group `is_past_limit`.
HALFSTEP_INLINE Decision conclude(const StepSettings& settings, const Findings& found,
                                  bool past_limit, Control& control, NormHistory& history) {
  const HeaderSummary& headers = found.headers;
  // The report and the spike guard get the norm from before the caller's own clipping.
  const double norm = found.clipped_norm / headers.clipped_by;
  control.ema_rate = 0;
  if (found.refusal != Refusal::none) {
    return {control, found.loss_scale, found.loss_scale, norm, Verdict::refused,
            false,   found.refusal,    found.refused_by};
  }
  Verdict verdict = headers.any_gradients ? Verdict::update : Verdict::no_gradients;
  if (headers.any_overflowed || past_limit) verdict = Verdict::non_finite;
  if (verdict == Verdict::update && norm > headers.spike_limit) {
    verdict = Verdict::spike;
    ++history.spikes;
  } else if (verdict == Verdict::update && settings.skips_spikes) {
    accept_norm(settings.guard, history, norm);
  }
  const bool give_up = advance(control, verdict, settings);
  return {control,
          found.loss_scale,
          scale_carried(settings, control),
          norm,
          verdict,
          give_up,
          Refusal::none,
          0,
          found.unscale * found.share / headers.clipped_by,
          headers.spike_limit};
}

/// The whole decision on one thread. Fills `merged` and `groups`, which have one for each group.
HALFSTEP_INLINE Decision decide(const StepSettings& settings, void* slots, Merged* merged,
                                Control& control, NormHistory& history, GroupDecision* groups) {
  const HeaderSummary headers = summary_of_all(slots, settings);
  for (i64 g = 0; g < settings.groups; ++g) {
    merged[g] = merge_ranks(slots, settings, headers.factor, g);
  }
  const Findings found =
      findings_of(settings, slots, headers, merge_groups(settings, merged), control);
  bool past_limit = false;
  for (i64 g = 0; g < settings.groups && found.refusal == Refusal::none; ++g) {
    groups[g] = decide_group(settings, found, merged[g]);
    past_limit = past_limit || is_past_limit(merged[g], groups[g]);
  }
  return conclude(settings, found, past_limit, control, history);
}

}  // namespace halfstep::math
