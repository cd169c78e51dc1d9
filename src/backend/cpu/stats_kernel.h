// The part of kernels.cpp that computes tensor stats.
#pragma once

#include "backend/cpu/update_kernel.h"
#include "math/tensor_stats.h"

namespace halfstep::cpu {
namespace {

inline void gradient_stats(const ElementSpan& run, math::TensorStats& stats) {
  math::with_element(run.dtype, [&]<class T>(T) {
    const auto* data = static_cast<const T*>(run.data);
    i64 i = 0;
    if constexpr (sizeof(T) <= 4) {
      Ints zeros{};
      Ints small{};
      Doubles squares[2] = {};
      for (; i + kWidth <= run.count; i += kWidth) {
        if (i % kStride == 0) prefetch(data + i, 2 * kAheadElements, kStride);
        const Floats magnitude = Vector::abs(Vector::load(data + i));
        float floats[kWidth];
        Vector::store(floats, magnitude);
        zeros -= magnitude == 0;  // True is -1.
        small -= magnitude < math::kFaint;
        for (int h = 0; h < 2; ++h) {
          squares[h] = Vector::add_square(squares[h], Vector::load_wide(floats + h * kWidth / 2));
        }
      }
      stats.elements += static_cast<double>(i);
      for (int lane = 0; lane < kWidth; ++lane) {
        stats.zeros += zeros[lane];
        stats.faint += small[lane] - zeros[lane];
        stats.gradient_squares += squares[lane % 2][lane / 2];
      }
    }
    for (; i < run.count; ++i) math::gradient_stats(stats, math::Lanes<double>::load(data + i));
  });
}

inline void weight_stats(const ElementSpan& run, const void* after, math::TensorStats& stats) {
  if (run.dtype == DType::float64) {
    for (i64 i = 0; i < run.count; ++i) {
      math::stats_weight(stats, static_cast<const double*>(run.data)[i],
                         static_cast<const double*>(after)[i]);
    }
    return;
  }
  const auto* old = static_cast<const float*>(run.data);
  const auto* fresh = static_cast<const float*>(after);
  Doubles weights{};
  Doubles updates{};
  i64 i = 0;
  for (; i + kWidth / 2 <= run.count; i += kWidth / 2) {
    const Doubles weight = Vector::load_wide(old + i);
    weights = Vector::add_square(weights, weight);
    updates = Vector::add_square(updates, Vector::load_wide(fresh + i) - weight);
  }
  for (int lane = 0; lane < kWidth / 2; ++lane) {
    stats.weight_squares += weights[lane];
    stats.update_squares += updates[lane];
  }
  for (; i < run.count; ++i) math::stats_weight(stats, old[i], fresh[i]);
}

}  // namespace
}  // namespace halfstep::cpu
