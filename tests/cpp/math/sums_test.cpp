// The exact sum, and the powers that stand in for libm's.
#include <algorithm>
#include <cmath>

#include "math/exact_sum.h"
#include "math/power.h"
#include "support/values.h"

namespace halfstep::test {
namespace {

math::ExactSum sum_of(const Values& terms) {
  math::ExactSum sum{};
  for (const double term : terms) math::add(sum, std::abs(term));
  return sum;
}

TEST(ExactSum, DoesNotDependOnOrderOrGrouping) {
  Values terms = Random(1).spread(5000, -40, 40);
  const math::ExactSum expected = sum_of(terms);
  std::sort(terms.begin(), terms.end());
  math::ExactSum regrouped = sum_of({terms.begin() + 1234, terms.end()});
  math::add(regrouped, sum_of({terms.begin(), terms.begin() + 1234}));
  EXPECT_TRUE(std::ranges::equal(regrouped.limbs, expected.limbs));
  EXPECT_TRUE(near({math::value_of(expected)}, {norm_of(terms, 1)}, 0, 0x1P-51));
}

TEST(ExactSum, HoldsAFullMantissaAtEveryExponentThatHasRoom) {
  for (int exponent = -320 + 52; exponent < 300; ++exponent) {
    const double term = std::ldexp(2 - 0x1P-52, exponent);
    ASSERT_EQ(math::value_of(sum_of({term})), term) << exponent;
  }
}

TEST(ExactSum, SpansTheSquaresOfFloat32) {
  for (const double x : {0x1P-149, 0x1.fffffeP-126, 0x1.fffffeP127}) {
    EXPECT_EQ(math::value_of(sum_of({x * x})), x * x);
  }
  EXPECT_EQ(math::value_of(sum_of({0, 0x1P-321, 0x1P-1074})), 0);
}

TEST(ExactSum, KeepsTermsThatAFloat64SumWouldLose) {
  EXPECT_EQ(math::value_of(sum_of(joined({1}, Values(4096, 0x1P-60)))), 1 + 0x1P-48);
}

TEST(ExactSum, CarriesThroughTwoToThe32Terms) {
  for (const double term : {2 - 0x1P-52, 0x1.fffffffffffffP299}) {
    math::ExactSum sum = sum_of({term});
    for (int doubling = 0; doubling < 32; ++doubling) math::add(sum, math::ExactSum(sum));
    EXPECT_EQ(math::value_of(sum), term * 0x1P32);
  }
}

TEST(Powers, IntegerPowersAreWithinOneRoundingForEachFactor) {
  for (const double base : {0.0, 0.5, 0.9, 0.999, 0.999999}) {
    for (const i64 exponent : {0, 1, 2, 3, 200, 1000}) {
      const auto factors = static_cast<double>(exponent);
      EXPECT_TRUE(near({math::integer_power(base, exponent)}, {std::pow(base, factors)}, 0,
                       factors * 0x1P-52));
    }
  }
  EXPECT_EQ(math::integer_power(0.999, i64{1} << 40), 0);
}

TEST(Powers, LogarithmsAndExponentialsMatchLibm) {
  Random random(2);
  for (const double x : random.spread(20000, -1022, 1023)) {
    ASSERT_TRUE(near({math::log2_of(std::abs(x))}, {std::log2(std::abs(x))}, 1e-13, 0x1P-52)) << x;
  }
  for (const double y : random.uniform(20000, 1000)) {
    ASSERT_TRUE(near({math::exp2_of(y)}, {std::exp2(y)}, 0, 1e-12)) << y;
  }
}

TEST(Powers, RealPowersMatchLibm) {
  // The logarithm's error grows by the factor p, and the exponential adds its own.
  for (const double p : {1.0 / 3, 1.5, 3.0, 20.0}) {
    for (const double x : Random(3).spread(2000, -40, 0)) {
      ASSERT_TRUE(
          near({math::power(std::abs(x), p)}, {std::pow(std::abs(x), p)}, 0, 1e-12 + p * 1e-13));
    }
  }
}

TEST(Powers, OneStaysOneAndZeroAddsNothingToASum) {
  for (const double p : {1.5, 3.0, 1e6, 1e300}) {
    EXPECT_EQ(math::power(1, p), 1);
    EXPECT_EQ(math::value_of(sum_of({math::power(0, p)})), 0);
  }
}

}  // namespace
}  // namespace halfstep::test
