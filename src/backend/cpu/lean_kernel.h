// The part of kernels.cpp that updates in the lean formats. It works on tiles that stay in the
// first-level cache, since a group's scale needs all of its new values. Each loop over a tile then
// depends on few choices, and is compiled for few.
#pragma once

#include "backend/cpu/update_kernel.h"
#include "math/lean.h"

namespace halfstep::cpu {
namespace {

using math::kGroup;
constexpr i64 kGroups = 16;
constexpr i64 kTile = kGroups * kGroup;

template <Moments kFormat>
using Stored = std::conditional_t<kFormat == Moments::fp32, float,
                                  std::conditional_t<kFormat == Moments::bf16, math::BFloat, u8>>;

struct Tile {
  float gradients[kTile];  // Only of types that have no loop of their own.
  float weights[kTile];    // Only for a formula that reads them.
  float directions[kTile];
  float moments[math::kMostLeanMoments][kTile];
  u32 largest[math::kMostLeanMoments][kGroups * kWidth];  // In each lane, for each group.
  u32 floors[math::kMostLeanMoments][kGroups];
};

/// Whole groups of a run, at most a tile.
struct Stretch {
  i64 count;
  const void* gradient;
  void* weight;
  void* extra;
  void* moments[math::kMostLeanMoments];
  u16* scales[math::kMostLeanMoments];
  u32 counter;
};

HALFSTEP_INLINE Words counters_from(u32 counter) {
  Words counters{};
  for (int lane = 0; lane < kWidth; ++lane) counters[lane] = lane * math::kCounterStep;
  return counters + counter;
}

/// Calls `visit` with a weight of the run's type, and its kind of master, or null without any.
template <class Visit>
HALFSTEP_INLINE void with_weights(const UpdateRun& run, const Visit& visit) {
  if (run.weight_dtype == DType::float32) return visit(float{}, math::Master<float>{});
  if (run.weight_dtype == DType::float16) return visit(math::Half{}, math::Master<math::Half>{});
  if (run.extra != nullptr) return visit(math::BFloat{}, math::Master<math::BFloat>{});
  visit(math::BFloat{}, math::NoMaster{});
}

template <class Rule, Moments kFormat, class Gradient>
__attribute__((noinline)) void advance_tile(const math::Coefficients<Rule, float> c,
                                            const Stretch s, Tile& tile) {
  const auto* gradient = static_cast<const Gradient*>(s.gradient);
  Words counters = counters_from(s.counter);
  for (i64 first = 0; first < s.count; first += kGroup) {
    prefetch(gradient + first, kAheadElements, kGroup);
    Words floors[math::kMostLeanMoments] = {};
    Words largest[math::kMostLeanMoments] = {};
    for (int k = 0; k < Rule::kMoments; ++k) {
      prefetch(static_cast<Stored<kFormat>*>(s.moments[k]) + first, kAheadElements, kGroup);
      if (kFormat == Moments::eight_bit) floors[k] += tile.floors[k][first / kGroup];
    }
#pragma GCC unroll 2
    for (i64 i = first; i < first + kGroup; i += kWidth, counters += kWidth * math::kCounterStep) {
      Floats moments[math::kMostMoments] = {};
      for (int k = 0; k < Rule::kMoments; ++k) {
        const auto* at = static_cast<Stored<kFormat>*>(s.moments[k]) + i;
        if constexpr (kFormat == Moments::eight_bit) {
          moments[k] = k >= Rule::kFirstSquare ? math::Code<true>::decode<Floats>(at, floors[k])
                                               : math::Code<false>::decode<Floats>(at, floors[k]);
        } else {
          moments[k] = Vector::load(at);
        }
      }
      const auto push =
          Rule::advance(c.terms, math::times(Vector::load(gradient + i), c.multiplier),
                        Rule::kReadsWeight ? Vector::load(tile.weights + i) : Floats{}, moments);
      Vector::store(tile.directions + i, Rule::direction(c.terms, push));
      for (int k = 0; k < Rule::kMoments; ++k) {
        auto* at = static_cast<Stored<kFormat>*>(s.moments[k]) + i;
        if constexpr (kFormat == Moments::eight_bit) {
          Vector::store(tile.moments[k] + i, moments[k]);
          largest[k] = larger(largest[k], bit_cast<Words>(Vector::abs(moments[k])));
        } else if constexpr (kFormat == Moments::bf16) {
          Vector::store_upper(at, math::moment_by_chance(moments[k], math::noise_of(counters)));
        } else {
          Vector::store(at, moments[k]);
        }
      }
    }
    for (int k = 0; kFormat == Moments::eight_bit && k < Rule::kMoments; ++k) {
      store_vector(tile.largest[k] + first / kGroup * kWidth, largest[k]);
    }
  }
}

/// The largest of each `kLanes` neighbours. Halving all groups at once takes few shuffles.
template <int kLanes>
HALFSTEP_INLINE void fold_largest(const u32* lanes, u32* largest) {
  u32 half[kGroups * kLanes / 2];
  u32* out = kLanes == 2 ? largest : half;
  for (int i = 0; i < kGroups * kLanes / 2; ++i) out[i] = larger(lanes[2 * i], lanes[2 * i + 1]);
  if constexpr (kLanes > 2) fold_largest<kLanes / 2>(half, largest);
}

template <bool kSquare>
HALFSTEP_INLINE void choose_floors(const Stretch& s, Tile& tile, int k) {
  u32 largest[kGroups];
  fold_largest<kWidth>(tile.largest[k], largest);
  for (i64 g = 0; g < kGroups; ++g) tile.floors[k][g] = math::Code<kSquare>::floor_for(largest[g]);
  for (i64 g = 0; g < s.count / kGroup; ++g)
    s.scales[k][g] = static_cast<u16>(tile.floors[k][g] >> 16);
}

/// Moves the weights, and stores `kCoded` moments of 8 bits: a signed one, then a square.
template <int kCoded, class Weight, class Master>
__attribute__((noinline)) void finish_tile(const Stretch s, Tile& tile, float decay,
                                           float step_size) {
  if (kCoded > 0) choose_floors<false>(s, tile, 0);
  if (kCoded > 1) choose_floors<true>(s, tile, 1);
  auto* weight = static_cast<Weight*>(s.weight);
  auto* extra = static_cast<typename Master::Extra*>(s.extra);
  Words counters = counters_from(s.counter);
  for (i64 first = 0; first < s.count; first += kGroup) {
    prefetch(weight + first, kAheadElements, kGroup);
    if (Master::kHasExtra) prefetch(extra + first, kAheadElements, kGroup);
    const Words floors[] = {Words{} + tile.floors[0][first / kGroup],
                            Words{} + tile.floors[1][first / kGroup]};
#pragma GCC unroll 2
    for (i64 i = first; i < first + kGroup; i += kWidth, counters += kWidth * math::kCounterStep) {
      const Words noise = math::noise_of(counters);
      auto* rest = Master::kHasExtra ? extra + i : nullptr;
      const Floats moved = Master::template load<Floats>(weight + i, rest) * decay -
                           Vector::load(tile.directions + i) * step_size;
      if constexpr (std::is_same_v<Master, math::NoMaster>) {
        Vector::store_upper(weight + i, math::weight_by_chance(moved, noise));
      } else {
        Master::store(weight + i, rest, moved);
      }
      if (kCoded > 0) {
        Vector::store_bytes(
            static_cast<u8*>(s.moments[0]) + i,
            math::Code<false>::encode(Vector::load(tile.moments[0] + i), floors[0], noise));
      }
      if (kCoded > 1) {
        Vector::store_bytes(
            static_cast<u8*>(s.moments[1]) + i,
            math::Code<true>::encode(Vector::load(tile.moments[1] + i), floors[1], noise));
      }
    }
  }
}

/// Brings what the formula's loop reads into the form that it expects.
__attribute__((noinline)) inline void begin_tile(const UpdateRun& run, Stretch& s, Tile& tile,
                                                 bool reads_weight) {
  for (int k = 0; k < math::kMostLeanMoments && s.scales[k] != nullptr; ++k) {
    prefetch(s.scales[k], 2 * kAheadElements / kGroup, 1);
    for (i64 g = 0; g < s.count / kGroup; ++g) tile.floors[k][g] = u32{s.scales[k][g]} << 16;
  }
  if (run.gradient.dtype == DType::float16 || run.gradient.dtype == DType::float64) {
    math::with_element(run.gradient.dtype, [&]<class T>(T) {
      for (i64 i = 0; i < s.count; i += kWidth) {
        prefetch(static_cast<const T*>(s.gradient) + i, kAheadElements, kWidth);
        Vector::store(tile.gradients + i, Vector::load(static_cast<const T*>(s.gradient) + i));
      }
    });
    s.gradient = tile.gradients;
  }
  if (!reads_weight) return;
  with_weights(run, [&]<class Weight, class Master>(Weight, Master) {
    const auto* extra = static_cast<typename Master::Extra*>(s.extra);
    for (i64 i = 0; i < s.count; i += kWidth) {
      Vector::store(tile.weights + i,
                    Master::template load<Floats>(static_cast<Weight*>(s.weight) + i,
                                                  Master::kHasExtra ? extra + i : nullptr));
    }
  });
}

template <class Rule, Moments kFormat>
HALFSTEP_INLINE void update_tile(const UpdateRun& run, const math::Coefficients<Rule, float>& c,
                                 Stretch s, Tile& tile) {
  static_assert(Rule::kMoments < 2 ? Rule::kFirstSquare >= 1 : Rule::kFirstSquare == 1);
  begin_tile(run, s, tile, Rule::kReadsWeight);
  if (run.gradient.dtype == DType::bfloat16) {
    advance_tile<Rule, kFormat, math::BFloat>(c, s, tile);
  } else {
    advance_tile<Rule, kFormat, float>(c, s, tile);
  }
  with_weights(run, [&]<class Weight, class Master>(Weight, Master) {
    finish_tile<kFormat == Moments::eight_bit ? Rule::kMoments : 0, Weight, Master>(
        s, tile, c.terms.decay, c.terms.step_size);
  });
}

/// Calls `visit` on each tile. A last group that is not whole is copied, and filled up with zeros.
template <class Visit>
HALFSTEP_INLINE void for_each_tile(const UpdateRun& run, const Visit& visit) {
  const auto size_of = [](DType dtype) -> i64 {
    return dtype == DType::float64 ? 8 : dtype == DType::float32 ? 4 : 2;
  };
  const i64 moment_size = run.format == Moments::fp32 ? 4 : run.format == Moments::bf16 ? 2 : 1;
  const i64 sizes[] = {size_of(run.gradient.dtype), size_of(run.weight_dtype),
                       run.weight_dtype == DType::float16 ? 4 : 2, moment_size, moment_size};
  void* const starts[] = {const_cast<void*>(run.gradient.data), run.weight, run.extra,
                          run.moments[0], run.moments[1]};
  constexpr int kArrays = 5;
  const i64 whole = run.gradient.count / kGroup * kGroup;
  for (i64 first = 0; first < run.gradient.count;) {
    const i64 count = first < whole ? smaller(kTile, whole - first) : run.gradient.count - whole;
    double copies[kArrays][kGroup];
    void* at[kArrays] = {};
    for (int a = 0; a < kArrays; ++a) {
      if (starts[a] == nullptr) continue;
      at[a] = static_cast<char*>(starts[a]) + first * sizes[a];
      if (first < whole) continue;
      __builtin_memset(copies[a], 0, sizeof copies[a]);
      at[a] = __builtin_memcpy(copies[a], at[a], count * sizes[a]);
    }
    Stretch s{larger(count, kGroup),
              at[0],
              at[1],
              at[2],
              {at[3], at[4]},
              {},
              run.counter + static_cast<u32>(first) * math::kCounterStep};
    for (int k = 0; k < math::kMostLeanMoments && run.scales[k] != nullptr; ++k) {
      s.scales[k] = static_cast<u16*>(run.scales[k]) + first / kGroup;
    }
    visit(s);
    for (int a = 1; first == whole && a < kArrays; ++a) {
      if (starts[a] == nullptr) continue;
      __builtin_memcpy(static_cast<char*>(starts[a]) + first * sizes[a], at[a], count * sizes[a]);
    }
    first += count;
  }
}

template <class Rule>
__attribute__((noinline)) void update_lean_as(const UpdateRun& run) {
  const auto c = math::coefficients<Rule, float>(*run.hyperparameters, run.multiplier, run.step);
  alignas(kLine) Tile tile;
  // A short tile folds these for all groups.
  __builtin_memset(tile.largest, 0, sizeof tile.largest);
  __builtin_memset(tile.floors, 0, sizeof tile.floors);
  for_each_tile(run, [&](const Stretch& s) {
    if constexpr (Rule::kMoments > 0) {
      if (run.format == Moments::bf16) return update_tile<Rule, Moments::bf16>(run, c, s, tile);
      if (run.format == Moments::eight_bit)
        return update_tile<Rule, Moments::eight_bit>(run, c, s, tile);
    }
    update_tile<Rule, Moments::fp32>(run, c, s, tile);
  });
}

inline void update_lean(const UpdateRun& run) {
  math::Formulas::for_each([&]<class Rule>(Rule, int number) {
    if constexpr (math::kCanBeLean<Rule>) {
      if (number == run.formula) update_lean_as<Rule>(run);
    }
  });
}

}  // namespace
}  // namespace halfstep::cpu
