// The part of kernels.cpp that reads gradients for the norm and the overflow check.
#pragma once

#include <type_traits>

#include "backend/cpu/kernels.h"
#include "backend/cpu/pairs.h"
#include "backend/cpu/prefetch.h"

namespace halfstep::cpu {
namespace {

using math::kBlock;
using math::kSumLanes;
using math::NormKind;
using Scalar = math::Lanes<double>;

/// A run of this many elements is taken to go on, and is worth prefetching far ahead for.
constexpr i64 kLongRun = 8 * kBlock;

/// Calls `visit` on each row of kSumLanes elements, the last one filled up with zeros.
template <class T, class Visit>
HALFSTEP_INLINE void for_each_row(const T* block, i64 count, bool is_long, const Visit& visit) {
  const i64 whole = count - count % kSumLanes;
  for (i64 i = 0; i < whole; i += kSumLanes) {
    constexpr auto kSize = static_cast<i64>(sizeof(T));
    for (i64 line = 0; is_long && line < kSumLanes; line += kLine / kSize) {
      prefetch_across_pages(block + i + line);
    }
    prefetch<kFirstLevel>(block + i, (is_long ? 1024 : 4096) / kSize, kSumLanes);
    visit(block + i);
  }
  if (whole == count) return;
  T last[kSumLanes] = {};
  __builtin_memcpy(last, block + whole, (count - whole) * sizeof(T));
  visit(+last);
}

/// Adds `term` of each element to `sum`, in the order of math/norm.h.
template <class T, class Term>
HALFSTEP_INLINE void sum_terms(const T* data, i64 count, math::ExactSum& sum, const Term& term) {
  for (i64 first = 0; first < count; first += kBlock) {
    double lanes[kSumLanes] = {};
    for_each_row(data + first, smaller(kBlock, count - first), count >= kLongRun,
                 [&](const T* row) {
                   for (int i = 0; i < kSumLanes; ++i) lanes[i] += term(Scalar::load(row + i));
                 });
    const double total = math::fold_lanes(lanes);
    if (math::fits_exact_sum(total)) math::add(sum, total);
  }
}

template <NormKind kKind>
u64 measure_as(const double* data, i64 count, math::ExactSum& sum) {
  u64 largest = 0;
  sum_terms(data, count, sum, [&](double x) {
    largest = larger(largest, math::magnitude_bits(x));
    return kKind == NormKind::two ? x * x : kKind == NormKind::one ? Scalar::abs(x) : 0;
  });
  return largest;
}

// A row as floats. A conversion to double needs no shuffle if it reads from memory.

HALFSTEP_INLINE const float* as_floats(const float* row, float (& /*room*/)[kSumLanes]) {
  return row;
}

HALFSTEP_INLINE const float* as_floats(const math::Half* row, float (&room)[kSumLanes]) {
#pragma GCC unroll 8
  for (i64 i = 0; i < kSumLanes; i += kWidth) Vector::store(room + i, Vector::load(row + i));
  through_memory(room);
  return room;
}

/// The even elements come first, and then the odd ones.
HALFSTEP_INLINE const float* as_floats(const math::BFloat* row, float (&room)[kSumLanes]) {
#pragma GCC unroll 4
  for (i64 i = 0; i < kSumLanes / 2; i += kWidth) {
    const Pair<Floats> pair = load_pair(row + 2 * i);
    Vector::store(room + i, pair.at[0]);
    Vector::store(room + i + kSumLanes / 2, pair.at[1]);
  }
  through_memory(room);
  return room;
}

constexpr int kDoubles = kWidth / 2;

/// math::fold_lanes, of `kLanes` lanes in vectors.
template <int kLanes>
HALFSTEP_INLINE double fold_vectors(Doubles* sums) {
  if constexpr (kLanes > kDoubles) {
#pragma GCC unroll 8
    for (int v = 0; v < kLanes / kDoubles / 2; ++v) sums[v] += sums[v + kLanes / kDoubles / 2];
    return fold_vectors<kLanes / 2>(sums);
  } else {
    double lanes[kDoubles];
    store_vector(lanes, *sums);
    return math::fold_lanes<kDoubles>(lanes);
  }
}

template <NormKind kKind, class T>
u64 measure_as(const T* data, i64 count, math::ExactSum& sum) {
  // Magnitudes order like their bits, and 16-bit ones go twice as many to a register.
  using Bits = std::conditional_t<sizeof(T) == 2, std::int16_t, i32>;
  using Raw = std::conditional_t<sizeof(T) == 2, ShortPairs, Ints>;
  constexpr i64 kRawWidth = sizeof(Raw) / sizeof(T);
  constexpr Bits kMagnitude = sizeof(T) == 2 ? 0x7FFF : 0x7FFFFFFF;
  Raw largest{};
  for (i64 first = 0; first < count; first += kBlock) {
    constexpr int kVectors = kSumLanes / kDoubles;
    Doubles sums[kVectors] = {};
    for_each_row(data + first, smaller(kBlock, count - first), count >= kLongRun,
                 [&](const T* row) __attribute__((always_inline)) {
#pragma GCC unroll 8
                   for (i64 i = 0; i < kSumLanes; i += kRawWidth) {
                     largest = larger<Raw>(largest, load_vector<Raw>(row + i) & kMagnitude);
                   }
                   if (kKind == NormKind::infinity) return;
                   alignas(kLine) float room[kSumLanes];
                   const float* floats = as_floats(row, room);
#pragma GCC unroll 16
                   for (i64 v = 0; v < kVectors; ++v) {
                     const Doubles x = Vector::load_wide(floats + v * kDoubles);
                     sums[v] = kKind == NormKind::two ? Vector::add_square(sums[v], x)
                                                      : sums[v] + Vector::abs_wide(x);
                   }
                 });
    // Folding in halves adds the odd lanes to the even ones last.
    const double total =
        std::is_same_v<T, math::BFloat>
            ? fold_vectors<kSumLanes / 2>(sums) + fold_vectors<kSumLanes / 2>(sums + kVectors / 2)
            : fold_vectors<kSumLanes>(sums);
    if (math::fits_exact_sum(total)) math::add(sum, total);
  }
  Bits top = 0;
  for (int i = 0; i < kRawWidth; ++i) top = larger<Bits>(top, largest[i]);
  const auto element = bit_cast<T>(top);
  return math::magnitude_bits(Scalar::load(&element));
}

inline u64 measure(const ElementSpan& run, NormKind kind, math::ExactSum& sum) {
  u64 largest = 0;
  math::with_element(run.dtype, [&]<class T>(T) {
    const auto* data = static_cast<const T*>(run.data);
    largest = kind == NormKind::two   ? measure_as<NormKind::two>(data, run.count, sum)
              : kind == NormKind::one ? measure_as<NormKind::one>(data, run.count, sum)
                                      : measure_as<NormKind::infinity>(data, run.count, sum);
  });
  return largest;
}

inline void add_powers(const ElementSpan& run, double largest, double p, math::ExactSum& sum) {
  math::with_element(run.dtype, [&]<class T>(T) {
    sum_terms(static_cast<const T*>(run.data), run.count, sum,
              [=](double x) { return math::relative_power(x, largest, p); });
  });
}

inline math::Faults count_faults(const ElementSpan& run, double limit) {
  math::Faults faults{};
  math::with_element(run.dtype, [&]<class T>(T) {
    const auto* data = static_cast<const T*>(run.data);
    for (i64 i = 0; i < run.count; ++i) math::count_fault(faults, Scalar::load(data + i), limit);
  });
  return faults;
}

}  // namespace
}  // namespace halfstep::cpu
