// The part of kernels.cpp that updates low-precision state. It works on tiles that stay in the
// first-level cache, since a group's scale needs all of its new values. Each loop over a tile then
// depends on few choices, and is compiled for few.
#pragma once

#include "backend/cpu/pairs.h"
#include "backend/cpu/update_kernel.h"
#include "math/low_precision.h"

namespace halfstep::cpu {
namespace {

using math::kGroup;
constexpr i64 kGroups = 32;
constexpr i64 kTile = kGroups * kGroup;
constexpr i64 kAhead = 2 * kTile;

template <Moments kFormat>
using Stored = std::conditional_t<kFormat == Moments::fp32, float,
                                  std::conditional_t<kFormat == Moments::bf16, math::BFloat, u8>>;

struct Tile {
  float gradients[kTile];  // Used only for dtypes that have no loop of their own.
  float weights[kTile];    // Used only by a formula that reads the weights.
  Pair<Floats> directions[kTile / kPair];
  Pair<Words> noise[kTile / kPair];
  Halves rounded[math::kMostMoments][kTile / kPair];  // Moments before 8-bit encoding.
  u16 largest[math::kMostMoments][kGroups * kPair];   // Each group's maximum in each lane.
};

/// Whole groups of a run, at most a tile.
struct TileOperands {
  i64 count;
  const void* gradient;
  void* weight;
  void* extra;
  void* moments[math::kMostMoments];
  u16* scales[math::kMostMoments];
  u32 counter;
};

/// Calls `visit` with a weight of the run's type, and its kind of master, or null without any.
template <class Visit>
HALFSTEP_INLINE void with_weights(const UpdateArgs& run, const Visit& visit) {
  if (run.weight_dtype == DType::float32) return visit(float{}, math::Master<float>{});
  if (run.weight_dtype == DType::float16) return visit(math::Half{}, math::Master<math::Half>{});
  if (run.extra != nullptr) return visit(math::BFloat{}, math::Master<math::BFloat>{});
  visit(math::BFloat{}, math::NoMaster{});
}

template <Moments kFormat, bool kSquare>
HALFSTEP_INLINE Pair<Floats> load_moment(const TileOperands& s, int k, i64 i) {
  const auto* at = static_cast<const Stored<kFormat>*>(s.moments[k]) + i;
  if constexpr (kFormat == Moments::eight_bit) {
    const Halves floor = Halves{} + s.scales[k][static_cast<u64>(i) / kGroup];
    return widen(math::Code<kSquare>::decode(Vector::load_bytes(at), floor));
  } else {
    return load_pair(at);
  }
}

/// Stores a moment. An 8-bit moment stays in the tile until its group's floor is known.
template <Moments kFormat, bool kSquare>
HALFSTEP_INLINE void store_moment(const TileOperands& s, int k, i64 i, const Pair<Floats>& x,
                                  const Pair<Words>& noise, Tile& tile, Halves& largest) {
  auto* at = static_cast<Stored<kFormat>*>(s.moments[k]) + i;
  if constexpr (kFormat == Moments::eight_bit) {
    const Halves rounded = upper_halves(math::round_code(x.at[0], noise.at[0]),
                                        math::round_code(x.at[1], noise.at[1]));
    tile.rounded[k][static_cast<u64>(i) / kPair] = rounded;
    largest = larger(largest, math::Code<kSquare>::magnitude(rounded));
  } else if constexpr (kFormat == Moments::bf16) {
    store_vector(at, math::flushed_bfloat(upper_halves(math::round_moment(x.at[0], noise.at[0]),
                                                       math::round_moment(x.at[1], noise.at[1]))));
  } else {
    store_vector(
        at, in_order({math::flushed<true, float>(x.at[0]), math::flushed<true, float>(x.at[1])}));
  }
}

template <class Rule, Moments kFormat, class Gradient>
__attribute__((noinline)) void advance_tile(const math::Coefficients<Rule, float> c,
                                            const TileOperands s, Tile& tile) {
  const auto* gradient = static_cast<const Gradient*>(s.gradient);
  Words counters{};
  for (int lane = 0; lane < kWidth; ++lane) counters[lane] = 2 * lane * math::kCounterStep;
  counters += s.counter;
  for (i64 first = 0; first < s.count; first += kGroup) {
    prefetch(gradient + first, kAhead, kGroup);
    for (int k = 0; k < Rule::kMoments; ++k) {
      prefetch(static_cast<Stored<kFormat>*>(s.moments[k]) + first, kAhead, kGroup);
    }
    Halves largest[math::kMostMoments] = {};
    for (i64 i = first; i < first + kGroup; i += kPair) {
      const u64 slot = static_cast<u64>(i) / kPair;
      const Pair<Words> noise{math::noise_of(counters),
                              math::noise_of(counters + math::kCounterStep)};
      counters += static_cast<u32>(kPair) * math::kCounterStep;
      tile.noise[slot] = noise;
      const Pair<Floats> gradients = load_pair(gradient + i);
      Pair<Floats> weights{};
      if (Rule::kReadsWeight) weights = load_pair(tile.weights + i);
      Floats even[math::kMostMoments] = {}, odd[math::kMostMoments] = {};
      math::for_each_moment<Rule>([&]<class M>(M) __attribute__((always_inline)) {
        const Pair<Floats> moment = load_moment<kFormat, M::kSquare>(s, M::kIndex, i);
        even[M::kIndex] = moment.at[0];
        odd[M::kIndex] = moment.at[1];
      });
      tile.directions[slot].at[0] =
          Rule::direction(c.terms, math::advance<false>(c, gradients.at[0], weights.at[0], even));
      tile.directions[slot].at[1] =
          Rule::direction(c.terms, math::advance<false>(c, gradients.at[1], weights.at[1], odd));
      math::for_each_moment<Rule>([&]<class M>(M) __attribute__((always_inline)) {
        constexpr int k = M::kIndex;
        store_moment<kFormat, M::kSquare>(s, k, i, {even[k], odd[k]}, noise, tile, largest[k]);
      });
    }
    for (int k = 0; kFormat == Moments::eight_bit && k < Rule::kMoments; ++k) {
      store_vector(tile.largest[k] + first / kGroup * kPair, largest[k]);
    }
  }
}

/// The largest of each `kLanes` neighbours. Halving all groups at once takes few shuffles.
template <int kLanes>
HALFSTEP_INLINE void fold_largest(const u16* lanes, u16* largest) {
  u16 half[kGroups * kLanes / 2];
  u16* out = kLanes == 2 ? largest : half;
  for (i64 i = 0; i < kGroups * kLanes / 2; ++i) out[i] = larger(lanes[2 * i], lanes[2 * i + 1]);
  if constexpr (kLanes > 2) fold_largest<kLanes / 2>(half, largest);
}

template <bool kSquare>
__attribute__((noinline)) void encode_tile(const TileOperands s, const Tile& tile, int k) {
  using Code = math::Code<kSquare>;
  u16 floors[kGroups];
  fold_largest<kPair>(tile.largest[k], floors);
  for (i64 g = 0; g < kGroups; g += kPair) {
    store_vector(floors + g, Code::floor_for(load_vector<Halves>(floors + g)));
  }
  u16* scales = s.scales[k];
  u8* codes = static_cast<u8*>(s.moments[k]);
  prefetch(scales, 2 * kAhead / kGroup, kGroups);
  for (u64 i = 0; i < static_cast<u64>(s.count); i += kPair) {
    const u16 floor = scales[i / kGroup] = floors[i / kGroup];
    Vector::store_bytes(codes + i, Code::encode(tile.rounded[k][i / kPair], Halves{} + floor));
  }
}

template <class Weight, class Master>
__attribute__((noinline)) void move_tile(const TileOperands s, const Tile& tile, float decay,
                                         float step_size) {
  auto* weight = static_cast<Weight*>(s.weight);
  auto* extra = static_cast<typename Master::Extra*>(s.extra);
  const auto moved = [=](Floats master, Floats direction) {
    return math::apply(master, direction, decay, step_size);
  };
  for (i64 i = 0; i < s.count; i += kPair) {
    if (i % kGroup == 0) prefetch(weight + i, kAhead, kGroup);
    if (i % kGroup == 0 && Master::kHasExtra) prefetch(extra + i, kAhead, kGroup);
    const u64 slot = static_cast<u64>(i) / kPair;
    const Pair<Floats>& directions = tile.directions[slot];
    if constexpr (std::is_same_v<Master, math::NoMaster>) {
      const auto [even, odd] = load_pair(weight + i).at;
      const Pair<Words>& noise = tile.noise[slot];
      store_vector(weight + i,
                   upper_halves(math::round_weight(moved(even, directions.at[0]), noise.at[0]),
                                math::round_weight(moved(odd, directions.at[1]), noise.at[1])));
    } else if constexpr (std::is_same_v<Weight, math::BFloat>) {
      const Pair<Floats> weights = load_pair(weight + i);
      const auto rest = load_vector<Words>(extra + i);
      const auto bits = [&](int h, Words raised) {
        const auto remainder = bit_cast<Words>(bit_cast<Ints>(raised) >> 16);
        return Master::bits_of(moved(Master::joined(weights.at[h], remainder), directions.at[h]));
      };
      const Words even = bits(0, rest << 16);
      const Words odd = bits(1, rest);
      store_vector(weight + i, upper_halves(even + Master::kHalfway, odd + Master::kHalfway));
      store_vector(extra + i, lower_halves(even, odd));
    } else {
      const Pair<Floats> ordered = in_order(directions);
      for (i64 h = 0; h < 2; ++h) {
        Weight* at = weight + i + h * kWidth;
        auto* rest = Master::kHasExtra ? extra + i + h * kWidth : nullptr;
        Master::store(at, rest, moved(Master::template load<Floats>(at, rest), ordered.at[h]));
      }
    }
  }
}

/// Converts the gradients and weights that the formula's loop reads to the types that it expects.
__attribute__((noinline)) inline void begin_tile(const UpdateArgs& run, TileOperands& s, Tile& tile,
                                                 bool reads_weight) {
  if (run.gradient.dtype == DType::float16 || run.gradient.dtype == DType::float64) {
    math::with_element(run.gradient.dtype, [&]<class T>(T) {
      for (i64 i = 0; i < s.count; i += kWidth) {
        prefetch(static_cast<const T*>(s.gradient) + i, kAhead, kWidth);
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
HALFSTEP_INLINE void update_tile(const UpdateArgs& run, const math::Coefficients<Rule, float>& c,
                                 TileOperands s, Tile& tile) {
  begin_tile(run, s, tile, Rule::kReadsWeight);
  if (run.gradient.dtype == DType::bfloat16) {
    advance_tile<Rule, kFormat, math::BFloat>(c, s, tile);
  } else {
    advance_tile<Rule, kFormat, float>(c, s, tile);
  }
  with_weights(run, [&]<class Weight, class Master>(Weight, Master) {
    move_tile<Weight, Master>(s, tile, c.terms.decay, c.terms.step_size);
  });
  if constexpr (kFormat == Moments::eight_bit) {
    math::for_each_moment<Rule>([&]<class M>(M) { encode_tile<M::kSquare>(s, tile, M::kIndex); });
  }
}

/// Calls `visit` on each tile. A last group that is not whole is copied, and filled up with zeros.
template <class Visit>
HALFSTEP_INLINE void for_each_tile(const UpdateArgs& run, const Visit& visit) {
  const auto size_of = [](DType dtype) -> i64 {
    return dtype == DType::float64 ? 8 : dtype == DType::float32 ? 4 : 2;
  };
  const i64 moment_size = run.format == Moments::fp32 ? 4 : run.format == Moments::bf16 ? 2 : 1;
  constexpr int kMomentsAt = 3;
  constexpr int kArrays = kMomentsAt + math::kMostMoments;
  i64 sizes[kArrays] = {size_of(run.gradient.dtype), size_of(run.weight_dtype),
                        run.weight_dtype == DType::float16 ? 4 : 2};
  void* starts[kArrays] = {const_cast<void*>(run.gradient.data), run.weight, run.extra};
  for (int k = 0; k < math::kMostMoments; ++k) {
    sizes[kMomentsAt + k] = moment_size;
    starts[kMomentsAt + k] = run.moments[k];
  }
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
    TileOperands s{larger(count, kGroup),
                   at[0],
                   at[1],
                   at[2],
                   {},
                   {},
                   run.counter + static_cast<u32>(first) * math::kCounterStep};
    for (int k = 0; k < math::kMostMoments; ++k) {
      s.moments[k] = at[kMomentsAt + k];
      if (run.scales[k] != nullptr) s.scales[k] = static_cast<u16*>(run.scales[k]) + first / kGroup;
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
__attribute__((noinline)) void update_low_precision_as(const UpdateArgs& run) {
  const auto c = math::coefficients<Rule, float>(*run.settings, run.multiplier, run.step);
  alignas(kLine) Tile tile;
  // Even a short tile folds the maxima of all groups, so they must be initialized.
  if (run.format == Moments::eight_bit) __builtin_memset(tile.largest, 0, sizeof tile.largest);
  for_each_tile(run, [&](const TileOperands& s) {
    if constexpr (Rule::kMoments > 0) {
      if (run.format == Moments::bf16) return update_tile<Rule, Moments::bf16>(run, c, s, tile);
      if (run.format == Moments::eight_bit)
        return update_tile<Rule, Moments::eight_bit>(run, c, s, tile);
    }
    update_tile<Rule, Moments::fp32>(run, c, s, tile);
  });
}

inline void update_low_precision(const UpdateArgs& run) {
  math::Formulas::for_each([&]<class Rule>(Rule, int number) {
    if constexpr (math::kCanBeLowPrecision<Rule>) {
      if (number == run.formula) update_low_precision_as<Rule>(run);
    }
  });
}

}  // namespace
}  // namespace halfstep::cpu
