// The one kernel body. The build compiles it for each instruction set, naming the target's
// header, width and table.
#include "backend/cpu/kernels.h"

#include <type_traits>

#include HALFSTEP_VECTOR_HEADER
#include "math/update.h"

namespace halfstep::cpu {
namespace {

using math::kBlock;
using math::kSumLanes;
using math::NormKind;
using Vector = math::Lanes<Floats>;
using Scalar = math::Lanes<double>;

constexpr i64 kLine = 64;
// How far ahead to ask for memory. The hardware's own prefetch stops at each 4 KiB page.
constexpr i64 kMeasureAheadBytes = 4096;
constexpr i64 kUpdateAheadElements = 512;

/// Asks for the `count` elements that lie `ahead` elements on. Past the end it does no harm.
template <class T>
HALFSTEP_INLINE void prefetch(const T* p, i64 ahead, i64 count) {
  constexpr auto kSize = static_cast<i64>(sizeof(T));
  for (i64 byte = 0; byte < count * kSize; byte += kLine) {
    const auto address = reinterpret_cast<u64>(p) + static_cast<u64>(ahead * kSize + byte);
    __builtin_prefetch(reinterpret_cast<const void*>(address));  // NOLINT(*-int-to-ptr)
  }
}

/// Calls `visit` on each row of kSumLanes elements, the last one filled up with zeros.
template <class T, class Visit>
HALFSTEP_INLINE void for_each_row(const T* block, i64 count, const Visit& visit) {
  T last[kSumLanes] = {};
  const i64 whole = count - count % kSumLanes;
  for (i64 i = whole; i < count; ++i) last[i - whole] = block[i];
  for (i64 i = 0; i < count; i += kSumLanes) {
    prefetch(block + i, kMeasureAheadBytes / static_cast<i64>(sizeof(T)), kSumLanes);
    visit(i < whole ? block + i : last);
  }
}

/// Adds `term` of each element to `sum`, in the order of math/norm.h.
template <class T, class Term>
HALFSTEP_INLINE void sum_terms(const T* data, i64 count, math::ExactSum& sum, const Term& term) {
  for (i64 first = 0; first < count; first += kBlock) {
    double lanes[kSumLanes] = {};
    for_each_row(data + first, smaller(kBlock, count - first), [&](const T* row) {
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

template <NormKind kKind, class T>
u64 measure_as(const T* data, i64 count, math::ExactSum& sum) {
  Ints largest{};
  for (i64 first = 0; first < count; first += kBlock) {
    Doubles sums[2 * kSumLanes / kWidth] = {};
    for_each_row(data + first, smaller(kBlock, count - first), [&](const T* row) {
#pragma GCC unroll 8
      for (i64 v = 0; v < kSumLanes / kWidth; ++v) {
        const Floats magnitude = Vector::abs(Vector::load(row + v * kWidth));
        largest = larger(largest, bit_cast<Ints>(magnitude));
        Doubles wide[2] = {};
        Vector::widen(magnitude, wide[0], wide[1]);
#pragma GCC unroll 2
        for (i64 half = 0; half < 2; ++half) {
          Doubles& lanes = sums[2 * v + half];
          if (kKind == NormKind::two) lanes = Vector::add_square(lanes, wide[half]);
          if (kKind == NormKind::one) lanes += wide[half];
        }
      }
    });
    double lanes[kSumLanes];
#pragma GCC unroll 16
    for (i64 v = 0; v < 2 * kSumLanes / kWidth; ++v) store_vector(lanes + v * kWidth / 2, sums[v]);
    const double total = math::fold_lanes(lanes);
    if (math::fits_exact_sum(total)) math::add(sum, total);
  }
  i32 top = 0;
  for (int i = 0; i < kWidth; ++i) top = larger(top, largest[i]);
  return math::magnitude_bits(bit_cast<float>(top));
}

u64 measure(const Run& run, NormKind kind, math::ExactSum& sum) {
  u64 largest = 0;
  math::with_element(run.dtype, [&]<class T>(T) {
    const auto* data = static_cast<const T*>(run.data);
    largest = kind == NormKind::two   ? measure_as<NormKind::two>(data, run.count, sum)
              : kind == NormKind::one ? measure_as<NormKind::one>(data, run.count, sum)
                                      : measure_as<NormKind::infinity>(data, run.count, sum);
  });
  return largest;
}

void add_powers(const Run& run, double largest, double p, math::ExactSum& sum) {
  math::with_element(run.dtype, [&]<class T>(T) {
    sum_terms(static_cast<const T*>(run.data), run.count, sum,
              [=](double x) { return math::relative_power(x, largest, p); });
  });
}

math::Faults count_faults(const Run& run, double limit) {
  math::Faults faults{};
  math::with_element(run.dtype, [&]<class T>(T) {
    const auto* data = static_cast<const T*>(run.data);
    for (i64 i = 0; i < run.count; ++i) math::count_fault(faults, Scalar::load(data + i), limit);
  });
  return faults;
}

template <class Weight, class Gradient>
void update_as(const UpdateRun& run) {
  using Master = math::Master<Weight>;
  using Real = typename Master::Real;
  const auto c = math::coefficients<Real>(*run.hyperparameters, run.multiplier, run.step);
  const math::Operands<Weight, Gradient> x{
      static_cast<const Gradient*>(run.gradient.data), static_cast<Weight*>(run.weight),
      static_cast<typename Master::Extra*>(run.extra), static_cast<Real*>(run.exp_avg),
      static_cast<Real*>(run.exp_avg_sq)};
  const i64 count = run.gradient.count;
  i64 i = 0;
  if constexpr (std::is_same_v<Real, float>) {
    constexpr i64 kStride = kLine / 2;
    for (; i + kStride <= count; i += kStride) {
      prefetch(x.gradient + i, kUpdateAheadElements, kStride);
      prefetch(x.weight + i, kUpdateAheadElements, kStride);
      if constexpr (Master::kHasExtra) prefetch(x.extra + i, kUpdateAheadElements, kStride);
      prefetch(x.exp_avg + i, kUpdateAheadElements, kStride);
      prefetch(x.exp_avg_sq + i, kUpdateAheadElements, kStride);
#pragma GCC unroll 2
      for (i64 v = 0; v < kStride; v += kWidth) math::update_at<Floats>(c, x, i + v);
    }
    for (; i + kWidth <= count; i += kWidth) math::update_at<Floats>(c, x, i);
  }
  for (; i < count; ++i) math::update_at<Real>(c, x, i);
}

void update(const UpdateRun& run) {
  math::with_element(run.weight_dtype, [&]<class Weight>(Weight) {
    math::with_element(run.gradient.dtype,
                       [&]<class Gradient>(Gradient) { update_as<Weight, Gradient>(run); });
  });
}

}  // namespace

const Kernels HALFSTEP_TABLE{HALFSTEP_TARGET, measure, add_powers, count_faults, update};

}  // namespace halfstep::cpu
