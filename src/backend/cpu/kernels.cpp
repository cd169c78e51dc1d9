// The one kernel body. The build compiles it for each instruction set, naming the target's
// header, width and table.
#include "backend/cpu/kernels.h"

#include <type_traits>

#include HALFSTEP_VECTOR_HEADER
#include "backend/cpu/low_precision_kernel.h"
#include "backend/cpu/prefetch.h"
#include "backend/cpu/stats_kernel.h"
#include "backend/cpu/update_kernel.h"
#include "math/elementwise.h"

namespace halfstep::cpu {
namespace {

using math::kBlock;
using math::kSumLanes;
using math::NormKind;
using Scalar = math::Lanes<double>;

constexpr i64 kMeasureAheadBytes = 4096;
constexpr i64 kFingerprintAheadBytes = 8192;

/// Calls `visit` on each row of kSumLanes elements, the last one filled up with zeros.
template <class T, class Visit>
HALFSTEP_INLINE void for_each_row(const T* block, i64 count, const Visit& visit) {
  T last[kSumLanes] = {};
  const i64 whole = count - count % kSumLanes;
  for (i64 i = whole; i < count; ++i) last[i - whole] = block[i];
  for (i64 i = 0; i < count; i += kSumLanes) {
    prefetch<kFirstLevel>(block + i, kMeasureAheadBytes / static_cast<i64>(sizeof(T)), kSumLanes);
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
  // Magnitudes order like their bits, and 16-bit ones go twice as many to a register.
  using Bits = std::conditional_t<sizeof(T) == 2, std::int16_t, i32>;
  using Raw = std::conditional_t<sizeof(T) == 2, ShortPairs, Ints>;
  constexpr i64 kRawWidth = sizeof(Raw) / sizeof(T);
  constexpr Bits kMagnitude = sizeof(T) == 2 ? 0x7FFF : 0x7FFFFFFF;
  Raw largest{};
  for (i64 first = 0; first < count; first += kBlock) {
    Doubles sums[2 * kSumLanes / kWidth] = {};
    for_each_row(data + first, smaller(kBlock, count - first), [&](const T* row) {
#pragma GCC unroll 8
      for (i64 i = 0; i < kSumLanes; i += kRawWidth) {
        largest = larger<Raw>(largest, load_vector<Raw>(row + i) & kMagnitude);
      }
#pragma GCC unroll 16
      for (i64 v = 0; v < 2 * kSumLanes / kWidth; ++v) {
        const Doubles x = Vector::load_wide(row + v * kWidth / 2);
        if (kKind == NormKind::two) sums[v] = Vector::add_square(sums[v], x);
        if (kKind == NormKind::one) sums[v] += Vector::abs_wide(x);
      }
    });
    double lanes[kSumLanes];
#pragma GCC unroll 16
    for (i64 v = 0; v < 2 * kSumLanes / kWidth; ++v) store_vector(lanes + v * kWidth / 2, sums[v]);
    const double total = math::fold_lanes(lanes);
    if (math::fits_exact_sum(total)) math::add(sum, total);
  }
  Bits top = 0;
  for (int i = 0; i < kRawWidth; ++i) top = larger<Bits>(top, largest[i]);
  const auto element = bit_cast<T>(top);
  return math::magnitude_bits(Scalar::load(&element));
}

u64 measure(const ElementSpan& run, NormKind kind, math::ExactSum& sum) {
  u64 largest = 0;
  math::with_element(run.dtype, [&]<class T>(T) {
    const auto* data = static_cast<const T*>(run.data);
    largest = kind == NormKind::two   ? measure_as<NormKind::two>(data, run.count, sum)
              : kind == NormKind::one ? measure_as<NormKind::one>(data, run.count, sum)
                                      : measure_as<NormKind::infinity>(data, run.count, sum);
  });
  return largest;
}

void add_powers(const ElementSpan& run, double largest, double p, math::ExactSum& sum) {
  math::with_element(run.dtype, [&]<class T>(T) {
    sum_terms(static_cast<const T*>(run.data), run.count, sum,
              [=](double x) { return math::relative_power(x, largest, p); });
  });
}

math::Faults count_faults(const ElementSpan& run, double limit) {
  math::Faults faults{};
  math::with_element(run.dtype, [&]<class T>(T) {
    const auto* data = static_cast<const T*>(run.data);
    for (i64 i = 0; i < run.count; ++i) math::count_fault(faults, Scalar::load(data + i), limit);
  });
  return faults;
}

void update(const UpdateArgs& run) {
  (run.low_precision ? update_low_precision : update_exact)(run);
}

void join(const ElementSpan& run, const void* extra, bool whole, float* masters) {
  math::with_master(run.dtype, whole, [&]<class T, class Master>(T, Master) {
    if constexpr (sizeof(T) == 2) {
      const auto* weights = static_cast<const T*>(run.data);
      const auto* rest = static_cast<const typename Master::Extra*>(extra);
      const i64 count = run.count;
      i64 i = 0;
      for (; rest != nullptr && i + kWidth <= count; i += kWidth) {
        Vector::store(masters + i, Master::template load<Floats>(weights + i, rest + i));
      }
      for (; i < count; ++i) masters[i] = math::master_at<Master>(weights + i, extra, i);
    }
  });
}

void split(const float* masters, i64 count, DType dtype, void* weights, void* extra, bool whole) {
  math::with_master(dtype, whole, [=]<class T, class Master>(T, Master) {
    if constexpr (sizeof(T) == 2) {
      T* rounded = static_cast<T*>(weights);
      auto* rest = static_cast<typename Master::Extra*>(extra);
      i64 i = 0;
      for (; i + kWidth <= count; i += kWidth) {
        Master::store(rounded + i, rest + i, Vector::load(masters + i));
      }
      for (; i < count; ++i) Master::store(rounded + i, rest + i, masters[i]);
    }
  });
}

void copy(void* data, DType dtype, const ElementSpan& run, math::Copy how, double number) {
  math::with_copy(how, dtype, run.dtype, [&]<class How, class To, class From>(How, To, From) {
    using Real = math::CopyReal<To, From>;
    To* to = static_cast<To*>(data);
    const auto* from = static_cast<const From*>(run.data);
    const auto factor = math::factor_of<Real>(number);
    const i64 count = run.count;
    i64 i = 0;
    if constexpr (std::is_same_v<Real, float>) {
      for (; i + kStride <= count; i += kStride) {
        prefetch(to + i, kAheadElements, kStride);
        prefetch(from + i, kAheadElements, kStride);
        for (i64 v = i; v < i + kStride; v += kWidth) {
          math::copy_at<How::value, Floats>(to + v, from + v, factor);
        }
      }
    }
    for (; i < count; ++i) math::copy_at<How::value, Real>(to + i, from + i, factor);
  });
}

// A plain loop, which the compiler turns into this target's vector code.
void mean(const ElementSpan& first_part, i64 stride, int ranks, void* out) {
  constexpr int kAtOnce = 128;
  const i64 count = first_part.count;
  math::with_element(first_part.dtype, [&]<class T>(T) {
    const auto* parts = static_cast<const T*>(first_part.data);
    T* means = static_cast<T*>(out);
    i64 i = 0;
    for (; i + kAtOnce <= count; i += kAtOnce)
      math::mean_of<kAtOnce>(parts + i, stride, ranks, means + i);
    for (; i < count; ++i) math::mean_of<1>(parts + i, stride, ranks, means + i);
  });
}

// The arithmetic of math::keep_mean, in its order.
void wide_mean(const PartSpans& spans, int divisor, void* out, bool add) {
  math::with_element(spans.first.dtype, [parts = spans, divisor, out, add]<class T>(T) {
    const auto part = [&](int rank) {
      return rank == parts.own_rank ? static_cast<const T*>(parts.own)
                                    : static_cast<const T*>(parts.first.data) + rank * parts.stride;
    };
    auto* means = static_cast<math::Kept<T>*>(out);
    const auto by = static_cast<math::Wider<T>>(divisor);
    i64 i = 0;
    if constexpr (sizeof(T) == 2) {
      constexpr i64 kVectors = kStride / kWidth;
      for (; i + kStride <= parts.first.count; i += kStride) {
        prefetch(means + i, kAheadElements, kStride);
        Floats sums[kVectors] = {};
        for (int rank = 0; rank < parts.ranks; ++rank) {
          const T* terms = part(rank) + i;
          prefetch(terms, kAheadElements, kStride);
#pragma GCC unroll 8
          for (i64 v = 0; v < kVectors; ++v) {
            const Floats term = Vector::load(terms + v * kWidth);
            sums[v] = rank == 0 ? term : sums[v] + term;
          }
        }
#pragma GCC unroll 8
        for (i64 v = 0; v < kVectors; ++v) {
          float* mean = means + i + v * kWidth;
          Vector::store(mean, add ? Vector::load(mean) + sums[v] / by : sums[v] / by);
        }
      }
    }
    for (; i < parts.first.count; ++i) {
      using Wide = math::Lanes<math::Wider<T>>;
      auto sum = Wide::load(part(0) + i);
      for (int rank = 1; rank < parts.ranks; ++rank) sum += Wide::load(part(rank) + i);
      const auto mean = static_cast<math::Kept<T>>(sum / by);
      means[i] = add ? means[i] + mean : mean;
    }
  });
}

template <class T>
u64 fingerprint_as(const T* data, i64 count, u32 index, u32 seed) {
  u64 total = 0;
  i64 i = 0;
  if constexpr (sizeof(T) <= 4) {
    constexpr i64 kPerLine = kLine / sizeof(T);
    Words spread{};
    for (int lane = 0; lane < kWidth; ++lane)
      spread[lane] = (index + lane) * math::kIndexSpread + seed;
    Longs sums{};
    for (; i + kPerLine <= count; i += kPerLine) {
      prefetch(data + i, kFingerprintAheadBytes / static_cast<i64>(sizeof(T)), kPerLine);
#pragma GCC unroll 4
      for (i64 v = 0; v < kPerLine; v += kWidth) {
        const T* at = data + i + v;
        const Words bits =
            sizeof(T) == 2 ? Vector::load_signed(at) & 0xFFFFU : load_vector<Words>(at);
        const auto [value, key] = math::factors_of(bits, spread);
        const auto a = bit_cast<Longs>(value);
        const auto b = bit_cast<Longs>(key);
        sums += Vector::multiply_lower(a, b) + Vector::multiply_lower(a >> 32, b >> 32);
        spread += kWidth * math::kIndexSpread;
      }
    }
    for (int lane = 0; lane < kWidth / 2; ++lane) total += sums[lane];
  }
  for (; i < count; ++i)
    total += math::fingerprint_term(data[i], index + static_cast<u32>(i), seed);
  return total;
}

u64 fingerprint(const ElementSpan& run, i64 index) {
  u64 total = 0;
  math::with_element(run.dtype, [&]<class T>(T) {
    total = fingerprint_as(static_cast<const T*>(run.data), run.count, static_cast<u32>(index),
                           math::seed_of(index));
  });
  return total;
}

void fill_normal(void* to, i64 count, DType dtype, i64 index, math::Normal normal) {
  constexpr i64 kAtOnce = 256;
  u64 bits[kAtOnce];
  float values[kAtOnce];
  for (i64 first = 0; first < count; first += kAtOnce) {
    const i64 length = smaller(kAtOnce, count - first);
    // Plain loops, which the compiler vectorises. Short ones let the processor overlap their turns.
    for (i64 i = 0; i < length; ++i) bits[i] = math::random_bits(normal.key, index + first + i);
    for (i64 i = 0; i < length; ++i) values[i] = math::radius_of(bits[i]);
    for (i64 i = 0; i < length; ++i) values[i] = values[i] * math::sine_of(bits[i]) * normal.sigma;
    math::with_element(dtype, [&]<class T>(T) {
      T* out = static_cast<T*>(to) + first;
      i64 i = 0;
      if constexpr (sizeof(T) < 8) {
        for (; i + kWidth <= length; i += kWidth) Vector::store(out + i, Vector::load(values + i));
      }
      for (; i < length; ++i) math::store_normal(out + i, values[i]);
    });
  }
}

}  // namespace

const Kernels HALFSTEP_TABLE{
    HALFSTEP_TARGET, measure,     add_powers,  count_faults,   update,      join, split, copy, mean,
    wide_mean,       fingerprint, fill_normal, gradient_stats, weight_stats};

}  // namespace halfstep::cpu
