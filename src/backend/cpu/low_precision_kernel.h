// The part of kernels.cpp that updates low-precision state, in one loop over a tile's groups. The
// loop takes bfloat16 and float32 as they are. Other types are converted a tile at a time.
#pragma once

#include <iterator>

#include "backend/cpu/code_tile.h"
#include "backend/cpu/update_kernel.h"

namespace halfstep::cpu {
namespace {

template <Moments kFormat>
using Stored = std::conditional_t<kFormat == Moments::fp32, float,
                                  std::conditional_t<kFormat == Moments::bf16, math::BFloat, u8>>;

/// How the loop finds the masters.
enum class Masters : u8 { none, remainders, floats };

/// At most a tile of a run. The arrays have room for an even number of whole groups.
struct TileOperands {
  i64 groups;
  const void* gradient;
  bool float_gradient;
  Masters masters;
  void* weight;
  void* extra;
  void* moments[math::kMostMoments];
  u16* scales[math::kMostMoments];
  u32 counter;
  bool fetch_near;
};

struct Tile {
  CodeTile codes[math::kMostMoments];
  u32 noise[kGroups];
  float gradients[kTile];
};

struct NoiseFactors {
  constexpr NoiseFactors() {
    for (int i = 0; i < kGroup; ++i) at[i / kPair][i % 2][i % kPair / 2] = math::noise_factor(i);
  }
  alignas(kLine) u32 at[kPairsInGroup][2][kWidth] = {};
};

HALFSTEP_INLINE Pair<Words> noise_at(const Tile& tile, i64 group, i64 pair) {
  static constexpr NoiseFactors kFactors;
  const Words noise = Words{} + tile.noise[group];
  return {math::noise_in_group(noise, load_vector<Words>(kFactors.at[pair][0])),
          math::noise_in_group(noise, load_vector<Words>(kFactors.at[pair][1]))};
}

HALFSTEP_INLINE void store_pair(float* p, const Pair<Floats>& x) {
  const Pair<Floats> ordered = in_order(x);
  Vector::store(p, ordered.at[0]);
  Vector::store(p + kWidth, ordered.at[1]);
}

template <Masters kMasters>
HALFSTEP_INLINE Pair<Floats> load_masters(const TileOperands& s, i64 i) {
  if (kMasters == Masters::floats) return load_pair(static_cast<const float*>(s.weight) + i);
  const auto weights = load_vector<Halves>(static_cast<const u16*>(s.weight) + i);
  if (kMasters == Masters::none) return widen(weights);
  // Master<BFloat>::joined, in 16-bit lanes. A NaN drops its remainder too, or rounding could
  // carry.
  const auto stored = load_vector<Halves>(static_cast<const u16*>(s.extra) + i);
  const Halves kept = math::Lanes<Halves>::zero_unless(weights, u16{0x7FFF}, stored);
  const auto rest = bit_cast<Words>((weights & 0x7F80) == 0x7F80 ? Halves{} : kept);
  const auto upper = bit_cast<Words>(weights - (bit_cast<Halves>(rest) >> 15));
  return {bit_cast<Floats>(Vector::lower_halves(rest, upper)),
          bit_cast<Floats>(Vector::upper_halves(rest, upper))};
}

/// `may_wrap` says that a NaN may have so many bits set that rounding it would carry.
template <Masters kMasters>
HALFSTEP_INLINE void store_masters(const TileOperands& s, i64 i, Pair<Floats> x,
                                   const Pair<Words>& noise, bool may_wrap) {
  using Master = math::Master<math::BFloat>;
  if (kMasters == Masters::floats) return store_pair(static_cast<float*>(s.weight) + i, x);
  constexpr bool kHasRest = kMasters == Masters::remainders;
  const auto rounded = [&](int h) __attribute__((always_inline)) {
    return bit_cast<Words>(x.at[h]) +
           (kHasRest ? Words{} + Master::kHalfway : noise.at[h] & 0xFFFFU);
  };
  Halves weights = Vector::upper_halves(rounded(0), rounded(1));
  // Only a weight that came out infinite or NaN can have needed saturation.
  if (may_wrap || __builtin_expect(Vector::any_has(weights, 0x7F80), 0)) {
    for (Floats& master : x.at) {
      master = kHasRest ? bit_cast<Floats>(Master::bits_of(master))
                        : math::saturate(master, math::kLargestBFloat);
    }
    weights = Vector::upper_halves(rounded(0), rounded(1));
  }
  store_vector(static_cast<u16*>(s.weight) + i, weights);
  if (kHasRest) {
    store_vector(static_cast<u16*>(s.extra) + i,
                 Vector::lower_halves(bit_cast<Words>(x.at[0]), bit_cast<Words>(x.at[1])));
  }
}

/// What a group's weights wait for while its divisions are under way.
struct Pending {
  Floats directions[2 * kPairsInGroup];
  Words noise[2 * kPairsInGroup];
};

/// Moves a group's moments on, and stores them.
template <Moments kFormat, Masters kMasters, class Rule>
HALFSTEP_INLINE void advance_group(const math::AfterShift<Rule, float>& c, const TileOperands& s,
                                   Tile& tile, i64 group, Pending& pending) {
  Halves rounded[math::kMostMoments][kPairsInGroup];
#pragma GCC unroll 2
  for (i64 pair = 0; pair < kPairsInGroup; ++pair) {
    const i64 i = group * kGroup + pair * kPair;
    const Pair<Floats> gradients =
        __builtin_expect(s.float_gradient, 0)
            ? load_pair(static_cast<const float*>(s.gradient) + i)
            : load_pair(static_cast<const math::BFloat*>(s.gradient) + i);
    const Pair<Floats> weights = Rule::kReadsWeight ? load_masters<kMasters>(s, i) : Pair<Floats>{};
    Floats moments[2][math::kMostMoments] = {};
    math::for_each_moment<Rule>([&]<class M>(M) __attribute__((always_inline)) {
      constexpr int k = M::kIndex;
      const auto* stored = static_cast<const Stored<kFormat>*>(s.moments[k]);
      Pair<Floats> moment;
      if constexpr (kFormat == Moments::eight_bit) {
        moment = tile.codes[k].template load<M::kSquare>(stored, group, pair);
      } else {
        moment = load_pair(stored + i);
      }
      for (int h = 0; h < 2; ++h) moments[h][k] = moment.at[h];
    });
    const Pair<Words> noise = noise_at(tile, group, pair);
#pragma GCC unroll 2
    for (int h = 0; h < 2; ++h) {
      const auto update = math::advance<false>(c, gradients.at[h], weights.at[h], moments[h]);
      pending.directions[2 * pair + h] = Rule::direction(c.terms, update);
      if (kMasters == Masters::none) pending.noise[2 * pair + h] = noise.at[h];
    }
    math::for_each_moment<Rule>([&]<class M>(M) __attribute__((always_inline)) {
      constexpr int k = M::kIndex;
      auto* stored = static_cast<Stored<kFormat>*>(s.moments[k]) + i;
      const Floats even = moments[0][k], odd = moments[1][k];
      if constexpr (kFormat == Moments::eight_bit) {
        rounded[k][pair] = Vector::upper_halves(math::round_code(even, noise.at[0]),
                                                math::round_code(odd, noise.at[1]));
      } else if constexpr (kFormat == Moments::bf16) {
        store_vector(stored, math::flushed_bfloat(
                                 Vector::upper_halves(math::round_moment(even, noise.at[0]),
                                                      math::round_moment(odd, noise.at[1]))));
      } else {
        store_pair(stored, {math::flushed<true, float>(even), math::flushed<true, float>(odd)});
      }
    });
  }
  if constexpr (kFormat == Moments::eight_bit) {
    math::for_each_moment<Rule>([&]<class M>(M) __attribute__((always_inline)) {
      tile.codes[M::kIndex].template keep<M::kSquare>(rounded[M::kIndex], group);
    });
  }
}

template <Moments kFormat, Masters kMasters, class Rule>
HALFSTEP_INLINE void move_group(const math::AfterShift<Rule, float>& c, const TileOperands& s,
                                i64 group, const Pending& pending) {
#pragma GCC unroll 2
  for (i64 pair = 0; pair < kPairsInGroup; ++pair) {
    const i64 i = group * kGroup + pair * kPair;
    Pair<Floats> masters = load_masters<kMasters>(s, i);
    for (int h = 0; h < 2; ++h) {
      masters.at[h] = math::apply(c, masters.at[h], pending.directions[2 * pair + h]);
    }
    Pair<Words> noise{};
    if (kMasters == Masters::none) noise = {pending.noise[2 * pair], pending.noise[2 * pair + 1]};
    if (math::kWritesDirection<Rule>) noise.at[0] = noise.at[1] = Words{} + math::kNoWeightNoise;
    store_masters<kMasters>(s, i, masters, noise, kFormat == Moments::fp32);
  }
}

template <Cache kCache, Moments kFormat, Masters kMasters, class Rule>
HALFSTEP_INLINE void prefetch_group(const TileOperands& s, i64 group) {
  constexpr i64 kAhead = kCache == kFirstLevel ? kNearElements : kTile;
  const i64 i = group * kGroup;
  if (__builtin_expect(s.float_gradient, 0)) {
    prefetch<kCache>(static_cast<const float*>(s.gradient) + i, kAhead, kGroup);
  } else {
    prefetch<kCache>(static_cast<const u16*>(s.gradient) + i, kAhead, kGroup);
  }
  using Weight = std::conditional_t<kMasters == Masters::floats, float, u16>;
  prefetch<kCache>(static_cast<const Weight*>(s.weight) + i, kAhead, kGroup);
  if (kMasters == Masters::remainders)
    prefetch<kCache>(static_cast<u16*>(s.extra) + i, kAhead, kGroup);
  for (int k = 0; k < Rule::kMoments; ++k) {
    prefetch<kCache>(static_cast<Stored<kFormat>*>(s.moments[k]) + i, kAhead, kGroup);
  }
}

/// The weights move a few groups behind the moments, for the reason that `update_in_stages` gives.
/// 8-bit moments have enough other work to hide the division behind.
template <Moments kFormat, Masters kMasters, class Rule>
__attribute__((noinline)) void update_groups(const math::AfterShift<Rule, float> c,
                                             const TileOperands s, Tile& tile) {
  constexpr i64 kLag = Rule::kSlow && kFormat != Moments::eight_bit ? 2 : 0;
  Pending pending[kLag == 0 ? 1 : kLag] = {};
  const auto advance = [&](i64 group) __attribute__((always_inline)) {
    s.fetch_near ? prefetch_group<kFirstLevel, kFormat, kMasters, Rule>(s, group)
                 : prefetch_group<kSecondLevel, kFormat, kMasters, Rule>(s, group);
    advance_group<kFormat, kMasters>(c, s, tile, group,
                                     pending[static_cast<u64>(group) % std::size(pending)]);
  };
  const auto move = [&](i64 group) __attribute__((always_inline)) {
    move_group<kFormat, kMasters>(c, s, group,
                                  pending[static_cast<u64>(group) % std::size(pending)]);
  };
  // Three loops, since GCC takes no constants out of a loop's conditional parts.
  const i64 lag = smaller(kLag, s.groups);
#pragma GCC unroll 1
  for (i64 group = 0; group < lag; ++group) advance(group);
  for (i64 group = lag; group < s.groups; ++group) {
    if (kLag > 0) move(group - kLag);
    advance(group);
    if (kLag == 0) move(group);
  }
#pragma GCC unroll 1
  for (i64 group = s.groups - lag; group < s.groups; ++group) move(group);
}

template <Moments kFormat, class Rule>
HALFSTEP_INLINE void update_tile(const math::AfterShift<Rule, float>& c, const TileOperands& s,
                                 Tile& tile) {
  constexpr bool kCoded = kFormat == Moments::eight_bit;
  for (int k = 0; kCoded && k < Rule::kMoments; ++k) tile.codes[k].open(s.scales[k], s.groups);
  // With float32 moments, only a weight that has no master is low-precision.
  if (kFormat == Moments::fp32 || s.masters == Masters::none) {
    update_groups<kFormat, Masters::none>(c, s, tile);
  } else if constexpr (kFormat != Moments::fp32) {
    s.masters == Masters::floats ? update_groups<kFormat, Masters::floats>(c, s, tile)
                                 : update_groups<kFormat, Masters::remainders>(c, s, tile);
  }
  if constexpr (kCoded) {
    math::for_each_moment<Rule>([&]<class M>(M) {
      constexpr int k = M::kIndex;
      tile.codes[k].template close<M::kSquare>(static_cast<u8*>(s.moments[k]), s.scales[k],
                                               s.groups);
    });
  }
}

/// Calls `update` on a tile whose noise is drawn, and whose types the loop can take.
template <class Update>
HALFSTEP_INLINE void with_staged_tile(const UpdateArgs& run, TileOperands s, Tile& tile,
                                      const Update& update) {
  Words counters{};
  for (int lane = 0; lane < kWidth; ++lane) counters[lane] = lane * math::kCounterStep;
  for (i64 g = 0; g < s.groups; g += kWidth) {
    const u32 first = s.counter + static_cast<u32>(g) * math::kCounterStep;
    store_vector(tile.noise + g, math::noise_of(counters + first));
  }
  const i64 count = s.groups * kGroup;
  const float shift = math::factor_of<float>(run.multiplier).shift;
  if (shift != 1 || (run.gradient.dtype != DType::bfloat16 && !s.float_gradient)) {
    math::with_element(run.gradient.dtype, [&]<class T>(T) {
      stage_gradients(static_cast<const T*>(s.gradient), count, shift, tile.gradients);
    });
    s.gradient = tile.gradients;
    s.float_gradient = true;
  }
  if (run.weight_dtype != DType::float16) return update(s);
  using Master = math::Master<math::Half>;
  auto* weights = static_cast<math::Half*>(s.weight);
  auto* masters = static_cast<float*>(s.extra);
  // The loop updates the masters in place, as float32 weights.
  for (i64 i = 0; i < count; i += kWidth) {
    if (i % kStride == 0) prefetch(weights + i, kTile, kStride);
    Vector::store(masters + i, Master::load<Floats>(weights + i, masters + i));
  }
  s.weight = masters;
  update(s);
  for (i64 i = 0; i < count; i += kWidth)
    Master::store_weight(weights + i, Vector::load(masters + i));
}

/// Calls `visit` on each tile. What is left after the last two whole groups is copied, and filled
/// up with zeros.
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
  const Masters masters = run.weight_dtype != DType::bfloat16 ? Masters::floats
                          : run.extra != nullptr              ? Masters::remainders
                                                              : Masters::none;
  const i64 whole = run.gradient.count / (2 * kGroup) * (2 * kGroup);
  for (i64 first = 0; first < run.gradient.count;) {
    const i64 count = first < whole ? smaller(kTile, whole - first) : run.gradient.count - whole;
    double copies[kArrays][2 * kGroup];
    void* at[kArrays] = {};
    for (int a = 0; a < kArrays; ++a) {
      if (starts[a] == nullptr) continue;
      at[a] = static_cast<char*>(starts[a]) + first * sizes[a];
      if (first < whole) continue;
      __builtin_memset(copies[a], 0, 2 * kGroup * sizes[a]);
      at[a] = __builtin_memcpy(copies[a], at[a], count * sizes[a]);
    }
    TileOperands s{.groups = divide_up(count, kGroup),
                   .gradient = at[0],
                   .float_gradient = run.gradient.dtype == DType::float32,
                   .masters = masters,
                   .weight = at[1],
                   .extra = at[2],
                   .moments = {},
                   .scales = {},
                   .counter = run.counter + static_cast<u32>(first / kGroup) * math::kCounterStep,
                   .fetch_near = run.fetch_near};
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
  const bool has_master = run.weight_dtype != DType::bfloat16 || run.extra != nullptr;
  if (has_master && (Rule::kMoments == 0 || run.format == Moments::fp32)) return update_exact(run);
  const auto c =
      math::after_shift(math::coefficients<Rule, float>(*run.settings, run.multiplier, run.step));
  alignas(kLine) Tile tile;
  const auto update = [&](const TileOperands& s) {
    if constexpr (Rule::kMoments > 0) {
      if (run.format == Moments::bf16) return update_tile<Moments::bf16>(c, s, tile);
      if (run.format == Moments::eight_bit) return update_tile<Moments::eight_bit>(c, s, tile);
    }
    update_tile<Moments::fp32>(c, s, tile);
  };
  for_each_tile(run, [&](const TileOperands& s) { with_staged_tile(run, s, tile, update); });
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
