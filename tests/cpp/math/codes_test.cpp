// Stochastic rounding, and the 8-bit codes.
#include "math/codes.h"

#include <cmath>

#include "support/values.h"

namespace halfstep::test {
namespace {

using math::Code;

u32 round_stochastically(float x, u32 noise) { return math::round_code(x, noise) >> 16; }

/// Of a group whose largest element was rounded with that noise.
template <bool kSquare>
u32 floor_beside(float largest, u32 noise = ~0U) {
  return Code<kSquare>::floor_for(Code<kSquare>::magnitude(round_stochastically(largest, noise)));
}

template <bool kSquare>
float through_code(float x, u32 floor, u32 noise) {
  const auto code =
      static_cast<u8>(Code<kSquare>::encode(round_stochastically(x, noise), math::zero_for(floor)));
  return math::value_of_code<kSquare>(code, static_cast<u16>(floor));
}

/// The exact mean over all 2^32 noises of a rounding that never shrinks as its noise grows.
template <class Round>
double mean_over_noise(const Round& round) {
  const double low = round(0);
  const double high = round(~0U);
  u64 lows = 0;
  for (u64 bit = u64{1} << 31; bit > 0; bit /= 2) {
    if (round(static_cast<u32>(lows + bit - 1)) == low) lows += bit;
  }
  return high + (low - high) * static_cast<double>(lows) * 0x1P-32;
}

TEST(StochasticRounding, RoundingToBfloat16IsExactOnAverage) {
  const auto cut = [](u32 bits) { return bit_cast<float>(bits & 0xFFFF0000U); };
  for (const double value : rounded(DType::float32, Random(1).spread(300, -130, 126))) {
    const auto x = static_cast<float>(value);
    EXPECT_EQ(mean_over_noise([&](u32 n) { return cut(math::round_moment(x, n)); }), x);
    EXPECT_EQ(mean_over_noise([&](u32 n) { return cut(math::round_weight(x, n >> 16)); }), x);
  }
  const auto most = [&](double x) { return cut(math::round_weight(float(x), ~0U)); };
  EXPECT_TRUE(same({most(0x1.fffffeP127), most(-kInf), most(kNan), most(-0.0)},
                   {0x1.feP127, -kInf, kNan, -0.0}));
}

TEST(StochasticRounding, NoiseIsUniformOverStepsAndOverElements) {
  constexpr int kDraws = 1 << 14;
  for (const bool by_step : {false, true}) {
    std::array<Values, 2> counts{Values(16), Values(16)};
    for (int i = 0; i < kDraws; ++i) {
      const u32 noise = math::noise_of(math::counter_of(7, by_step ? i : 1, by_step ? 5 : i));
      ++counts[0][noise >> 28];
      ++counts[1][noise >> 12 & 15];
    }
    // Five standard deviations.
    for (const Values& seen : counts) EXPECT_TRUE(near(seen, Values(16, kDraws / 16.0), 155));
  }
}

TEST(StochasticRounding, TheElementsOfAGroupHaveUniformAndUncorrelatedNoise) {
  constexpr int kDraws = 1 << 12;
  constexpr int kSeries = 2 * math::kGroup;  // Each element's two halves.
  std::vector<std::array<bool, kSeries>> flips(kDraws);
  for (int step = 0; step < kDraws; ++step) {
    const u32 group = math::noise_of(math::counter_of(7, step, 5));
    for (int i = 0; i < kSeries; ++i) {
      const u32 noise = math::noise_in_group(group, math::noise_factor(i / 2));
      flips[step][i] = (noise >> (i % 2 == 0 ? 15 : 31) & 1) != 0;
    }
  }
  for (int a = 0; a < kSeries; ++a) {
    for (int b = 0; b <= a; ++b) {
      int count = 0;
      for (const auto& flip : flips) count += flip[a] != (a != b && flip[b]) ? 1 : 0;
      ASSERT_NEAR(count, kDraws / 2.0, 160) << a << " and " << b;  // Five standard deviations.
    }
  }
}

TEST(Codes, AreExactOnAverageWithinTheirRange) {
  Random random(2);
  for (const double size : random.spread(300, -90, 120)) {
    const auto largest = static_cast<float>(std::abs(size));
    const auto square = static_cast<float>(std::abs(largest * random.spread(1, -31, -1)[0]));
    const auto mean = static_cast<float>(largest * random.spread(1, -15, -1)[0]);
    const u32 squares = floor_beside<true>(largest);
    const u32 means = floor_beside<false>(largest);
    EXPECT_EQ(mean_over_noise([&](u32 n) { return through_code<true>(square, squares, n); }),
              square);
    EXPECT_EQ(mean_over_noise([&](u32 n) { return through_code<false>(mean, means, n); }), mean);
  }
}

TEST(Codes, HoldTheLargestOfAGroupAtEveryMagnitude) {
  constexpr u32 kStep = 1U << 20;
  for (u32 bits = bit_cast<u32>(0x1P-124F); bits < bit_cast<u32>(0x1.eP127F); bits += kStep) {
    const float x = bit_cast<float>(bits + kStep / 2);
    for (const u32 noise : {0U, ~0U}) {
      const float expected = bit_cast<float>(noise == 0 ? bits : bits + kStep);
      ASSERT_EQ(through_code<true>(x, floor_beside<true>(x, noise), noise), expected);
      ASSERT_EQ(through_code<false>(-x, floor_beside<false>(-x, noise), noise), -expected);
    }
  }
}

TEST(Codes, KeepZerosButNeverMakeASmallSquareZero) {
  for (const u32 noise : {0U, math::kNoNoise, ~0U}) {
    EXPECT_EQ(through_code<true>(0, floor_beside<true>(0, noise), noise), 0);
    for (const float largest : {0.0F, 0x1P-125F, 1.0F, 0x1P126F}) {
      EXPECT_EQ(through_code<false>(0, floor_beside<false>(largest), noise), 0);
      if (largest == 0) continue;
      EXPECT_GE(through_code<true>(0x1P-126F, floor_beside<true>(largest), noise),
                std::max(largest * 0x1P-32, 0x1P-126));
    }
  }
}

TEST(Codes, NeverStandForASubnormal) {
  const float least = 0x1P-125F;
  for (int code = 0; code < 256; ++code) {
    for (const float x : {math::decode_one(true, static_cast<u8>(code),
                                           static_cast<u16>(floor_beside<true>(least))),
                          math::decode_one(false, static_cast<u8>(code),
                                           static_cast<u16>(floor_beside<false>(least)))}) {
      EXPECT_NE(std::fpclassify(x), FP_SUBNORMAL) << code;
    }
  }
}

}  // namespace
}  // namespace halfstep::test
