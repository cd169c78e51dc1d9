// The one kernel body. The build compiles it for each instruction set, naming the target's
// header, width and table.
#include "backend/cpu/kernels.h"

#include <type_traits>

#include HALFSTEP_VECTOR_HEADER
#include "backend/cpu/low_precision_kernel.h"
#include "backend/cpu/measure_kernel.h"
#include "backend/cpu/prefetch.h"
#include "backend/cpu/stats_kernel.h"
#include "backend/cpu/update_kernel.h"
#include "math/elementwise.h"

namespace halfstep::cpu {
namespace {

constexpr i64 kFingerprintAheadBytes = 8192;

void update(const UpdateArgs& run) {
  (run.low_precision ? update_low_precision : update_exact)(run);
}

template <class Master, class Weight, class Real>
void average_as(const Weight* weights, const typename Master::Extra* extra, i64 count,
                Real* averages, Real rate) {
  i64 i = 0;
  if constexpr (std::is_same_v<Real, float>) {
    for (; i + kStride <= count; i += kStride) {
      // The weights are in the cache, so this is the only stream.
      prefetch(averages + i, 2 * kAheadElements, kStride);
#pragma GCC unroll 8
      for (i64 v = i; v < i + kStride; v += kWidth) {
        const Floats master = extra != nullptr
                                  ? Master::template load<Floats>(weights + v, extra + v)
                                  : Vector::load(weights + v);
        Vector::store(averages + v, math::next_average(Vector::load(averages + v), master, rate));
      }
    }
  }
#pragma GCC unroll 1
  for (; i < count; ++i) {
    averages[i] =
        math::next_average(averages[i], math::master_at<Master>(weights + i, extra, i), rate);
  }
}

void average(const ElementSpan& run, const void* extra, bool whole, void* averages, double rate) {
  math::with_master(run.dtype, whole, [&]<class T, class Master>(T, Master) {
    using Real = typename Master::Real;
    average_as<Master>(static_cast<const T*>(run.data),
                       static_cast<const typename Master::Extra*>(extra), run.count,
                       static_cast<Real*>(averages), static_cast<Real>(rate));
  });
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

// The arithmetic of math::wide_mean_at, in its order.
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
    HALFSTEP_TARGET, measure,     add_powers,  count_faults,   update,
    average,         join,        split,       copy,           mean,
    wide_mean,       fingerprint, fill_normal, gradient_stats, weight_stats};

}  // namespace halfstep::cpu
