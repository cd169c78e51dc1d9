// The functions that are compiled once for each instruction set. All work on adjacent elements.
#pragma once

#include <halfstep/options.h>
#include <halfstep/tensor.h>

#include "math/copy.h"
#include "math/decision.h"
#include "math/low_precision.h"
#include "math/norm.h"
#include "math/normal.h"
#include "math/rule.h"

namespace halfstep::cpu {

/// A run of gradient elements that starts at a block's border.
struct ElementSpan {
  const void* data;
  i64 count;
  DType dtype;
};

/// Each rank's run of the same elements. They lie `stride` elements apart, except that rank
/// `own_rank`'s is at `own`.
struct PartSpans {
  ElementSpan first;
  i64 stride;
  int ranks;
  int own_rank = -1;
  const void* own = nullptr;
};

struct UpdateArgs {
  ElementSpan gradient;
  void* weight;
  DType weight_dtype;
  void* extra;
  void* moments[math::kMostMoments];
  const math::Settings* settings;
  double multiplier;
  i64 step;
  int formula = 0;
  bool fetch_near = false;  ///< See `prefers_near_prefetch`.
  // The low-precision fields, as in Segment.
  bool low_precision = false;
  Moments format = Moments::fp32;
  void* scales[math::kMostMoments] = {};
  u32 counter = 0;  ///< The first group's stochastic-rounding counter.
};

struct Kernels {
  const char* name;
  /// Returns the largest magnitude's bits. For the 1- and 2-norm, adds the run's terms to `sum`.
  u64 (*measure)(const ElementSpan& run, math::NormKind kind, math::ExactSum& sum);
  /// Adds the terms of any other norm.
  void (*add_powers)(const ElementSpan& run, double largest, double p, math::ExactSum& sum);
  math::Faults (*count_faults)(const ElementSpan& run, double limit);
  void (*update)(const UpdateArgs& run);

  /// Moves `averages` toward the masters of `weights`, whose extra state may be null.
  void (*average)(const ElementSpan& weights, const void* extra, bool whole, void* averages,
                  double rate);

  /// Joins 16-bit weights and their extra state, which may be null, into masters; and splits them.
  void (*join)(const ElementSpan& weights, const void* extra, bool whole, float* masters);
  void (*split)(const float* masters, i64 count, DType dtype, void* weights, void* extra,
                bool whole);

  // See the DeviceOps methods of the same names.
  void (*copy)(void* to, DType dtype, const ElementSpan& from, math::Copy how, double factor);
  void (*mean)(const ElementSpan& first_part, i64 stride, int ranks, void* out);
  void (*wide_mean)(const PartSpans& parts, int divisor, void* out, bool add);
  u64 (*fingerprint)(const ElementSpan& run, i64 index);
  void (*fill_normal)(void* to, i64 count, DType dtype, i64 index, math::Normal normal);

  /// These two add to `stats`. The masters are float32 or float64.
  void (*gradient_stats)(const ElementSpan& run, math::TensorStats& stats);
  void (*weight_stats)(const ElementSpan& before, const void* after, math::TensorStats& stats);
};

// Each build of kernels.cpp exports its table and nothing else.
extern const Kernels kernels_baseline;
extern const Kernels kernels_avx2;
extern const Kernels kernels_avx512;
extern const Kernels kernels_neon;
/// The AVX-512 body at its own width, on baseline instructions. Only the tests build it.
extern const Kernels kernels_wide;

}  // namespace halfstep::cpu
