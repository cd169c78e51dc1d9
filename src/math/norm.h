// The gradient norm, from single elements to the total over groups and ranks.
//
// A tensor is cut into blocks, counted from its start. Element i of a block is added to lane
// i % kSumLanes, in order, in float64. The lanes are folded in halves, and the block's sum goes
// into an ExactSum. Every back end keeps this order, which is why all give the same bits.
#pragma once

#include "core/portable.h"
#include "math/exact_sum.h"
#include "math/lanes.h"
#include "math/power.h"

namespace halfstep::math {

/// Work is only ever cut at multiples of this many elements.
inline constexpr i64 kBlock = 4096;
inline constexpr int kSumLanes = 32;

inline constexpr double kInfinity = __builtin_huge_val();

enum class NormKind : u32 { one, two, infinity, other };

HALFSTEP_INLINE NormKind kind_of_norm(double p) {
  if (p == 1) return NormKind::one;
  if (p == 2) return NormKind::two;
  return p == kInfinity ? NormKind::infinity : NormKind::other;
}

/// The bits of |x|. As integers they order like the magnitudes, with NaN above infinity.
HALFSTEP_INLINE u64 magnitude_bits(double x) { return bit_cast<u64>(x) & ~(u64{1} << 63); }

/// One rank's measurement of one group's gradients.
struct Totals {
  /// The sum of |g| or g^2. For other norms, of (|g| / largest)^p, which stays in range.
  ExactSum sum;
  u64 largest;       ///< Magnitude bits, over the elements that this rank counts in the norm.
  u64 largest_seen;  ///< Magnitude bits, over all of this rank's elements.
};

HALFSTEP_INLINE bool in_float_range(u64 magnitude) {
  return magnitude <= magnitude_bits(kLargestFloat);
}

/// A sum too large to add comes from elements that `largest` reports anyway.
HALFSTEP_INLINE bool fits_exact_sum(double block_sum) { return block_sum < 0x1P300; }

/// One element's term of a norm of kind `other`.
HALFSTEP_INLINE double relative_power(double element, double largest, double p) {
  return power(Lanes<double>::abs(element) / largest, p);
}

/// Whether `relative_power` can be taken against this largest magnitude.
HALFSTEP_INLINE bool has_relative_powers(u64 largest) {
  return largest != 0 && in_float_range(largest);
}

template <int kLanes = kSumLanes>
HALFSTEP_INLINE double fold_lanes(double* lanes) {
  for (int half = kLanes / 2; half > 0; half /= 2) {
    for (int i = 0; i < half; ++i) lanes[i] += lanes[i + half];
  }
  return lanes[0];
}

/// Totals of several groups or ranks.
struct Merged {
  Totals totals;
  double relative;  ///< Stands in for `totals.sum` in norms of kind `other`.
};

HALFSTEP_INLINE void merge(Merged& into, const Merged& from, double p) {
  const u64 largest = larger(into.totals.largest, from.totals.largest);
  if (kind_of_norm(p) == NormKind::other && has_relative_powers(largest)) {
    const auto top = bit_cast<double>(largest);
    into.relative = into.relative * relative_power(bit_cast<double>(into.totals.largest), top, p) +
                    from.relative * relative_power(bit_cast<double>(from.totals.largest), top, p);
  }
  add(into.totals.sum, from.totals.sum);
  into.totals.largest = largest;
  into.totals.largest_seen = larger(into.totals.largest_seen, from.totals.largest_seen);
}

HALFSTEP_INLINE void merge(Merged& into, const Totals& from, double p) {
  merge(into, Merged{from, kind_of_norm(p) == NormKind::other ? value_of(from.sum) : 0}, p);
}

/// The norm. NaN if any element is, else infinite if any is past float32's range.
HALFSTEP_INLINE double norm_of(const Merged& merged, double p) {
  const Totals& totals = merged.totals;
  if (totals.largest_seen > magnitude_bits(kInfinity)) return bit_cast<double>(u64{0x7FF8} << 48);
  if (!in_float_range(totals.largest_seen)) return kInfinity;
  const auto largest = bit_cast<double>(totals.largest);
  switch (kind_of_norm(p)) {
    case NormKind::one:
      return value_of(totals.sum);
    case NormKind::two:
      return Lanes<double>::sqrt(value_of(totals.sum));
    case NormKind::infinity:
      return largest;
    default:
      return largest * power(merged.relative, 1 / p);
  }
}

/// The norm of two vectors end to end, from their norms. NaN if either norm is.
HALFSTEP_INLINE double joint_norm(double a, double b, double p) {
  const double high = larger(a, b);
  if (!(a + b < kInfinity) || high == 0) return a + b;
  if (p == kInfinity || smaller(a, b) == 0) return high;
  return high * power(1 + power(smaller(a, b) / high, p), 1 / p);
}

/// The totals of the same elements times `factor`, with `largest_seen` left as it is.
HALFSTEP_INLINE Totals scaled_totals(Totals totals, double factor, double p) {
  if (!in_float_range(totals.largest_seen)) return totals;
  totals.largest = magnitude_bits(bit_cast<double>(totals.largest) * factor);
  if (p != 1 && p != 2) return totals;
  const double sum = value_of(totals.sum) * (p == 1 ? factor : factor * factor);
  totals.sum = {};
  if (fits_exact_sum(sum)) add(totals.sum, sum);
  return totals;
}

/// The totals of a tensor of which only the norm is known.
HALFSTEP_INLINE Totals totals_with_norm(double norm, double p) {
  Totals totals{{}, magnitude_bits(1), magnitude_bits(norm)};
  add(totals.sum, 1);
  return scaled_totals(totals, norm, p);
}

}  // namespace halfstep::math
