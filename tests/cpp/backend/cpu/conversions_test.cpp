// The 16-bit types and their masters, on every bit pattern. The references here use the formats'
// definitions, and none of the library's conversions.
#include <algorithm>
#include <cmath>
#include <cstring>

#include "support/float_modes.h"
#include "support/rig.h"

namespace halfstep::test {
namespace {

constexpr u32 kPatterns = 65536;
constexpr u32 kSign = 0x8000;
constexpr Hyperparameters kIdle{.lr = 0};
/// Enough for a whole stride, single vectors and a scalar tail on every table.
constexpr std::size_t kEveryPath = 32 + 16 + 3;

int fraction_bits(DType dtype) { return dtype == DType::float16 ? 10 : 7; }
u32 infinity_bits(DType dtype) { return kSign - (1U << fraction_bits(dtype)); }

/// Reads infinity's bits as the next power of two.
double magnitude_of(DType dtype, u32 bits) {
  const int digits = fraction_bits(dtype);
  const int bias = dtype == DType::float16 ? 15 : 127;
  const auto exponent = static_cast<int>(bits >> digits);
  const u32 significand = bits % (1U << digits) + (exponent > 0 ? 1U << digits : 0);
  return std::ldexp(significand, std::max(exponent, 1) - bias - digits);
}

double value_of(DType dtype, u32 bits) {
  const u32 rest = bits % kSign;
  if (rest > infinity_bits(dtype)) return kNan;
  const double magnitude = rest == infinity_bits(dtype) ? kInf : magnitude_of(dtype, rest);
  return bits >= kSign ? -magnitude : magnitude;
}

Values all_values(DType dtype) {
  Values values(kPatterns);
  for (u32 bits = 0; bits < kPatterns; ++bits) values[bits] = value_of(dtype, bits);
  return values;
}

Bytes all_patterns() {
  Bytes bytes(std::size_t{2} * kPatterns);
  for (u32 bits = 0; bits < kPatterns; ++bits) {
    const auto pattern = static_cast<u16>(bits);
    std::memcpy(&bytes[std::size_t{2} * bits], &pattern, sizeof pattern);
  }
  return bytes;
}

enum class Ties : std::uint8_t { to_even, away };

/// Every finite value, the tie above it, and the float32 neighbours of both, with either sign.
struct Probes {
  Probes(DType dtype, Ties ties) {
    for (u32 bits = 0; bits < infinity_bits(dtype); ++bits) {
      const double below = magnitude_of(dtype, bits);
      const double above = value_of(dtype, bits + 1);
      const auto tie = static_cast<float>((below + magnitude_of(dtype, bits + 1)) / 2);
      add(below, below);
      add(std::nextafter(static_cast<float>(below), tie), below);
      add(std::nextafter(tie, 0.0F), below);
      add(tie, ties == Ties::to_even && bits % 2 == 0 ? below : above);
      add(std::nextafter(tie, INFINITY), above);
      add(std::nextafter(static_cast<float>(above), tie), above);
    }
  }

  /// Keeps the inputs whose magnitude is in [low, high].
  [[nodiscard]] Probes between(double low, double high) const {
    Probes kept;
    for (std::size_t i = 0; i < inputs.size(); i += 2) {
      if (inputs[i] >= low && inputs[i] <= high) kept.add(inputs[i], nearest[i]);
    }
    return kept;
  }

  Values inputs, nearest;

 private:
  Probes() = default;
  void add(double input, double result) {
    for (const double sign : {1, -1}) {
      inputs.push_back(sign * input);
      nearest.push_back(sign * result);
    }
  }
};

HostParameter zeros(DType dtype, std::size_t count) {
  HostParameter p(dtype, Values(count), DType::float32, Values(count));
  return p;
}

/// A parameter that the kernel has just given these masters. From a weight of zero, with these
/// settings, the update is exactly minus the first moment, if that is 2^-99 or more.
HostParameter arrive_at(const cpu::Kernels& kernels, DType dtype, const Values& masters) {
  HostParameter p = zeros(dtype, masters.size());
  p.exp_avg = encode(DType::float32, scaled(masters, -1));
  p.update(kernels, {.lr = 1, .beta1 = 0.5, .eps = 1, .weight_decay = 0});
  std::ranges::fill(p.exp_avg, std::byte{0});
  return p;
}

Values weights_of(const HostParameter& p) { return decode(p.dtype, p.weight); }

Values repeated(const Values& values) {
  Values all;
  for (const double value : values) all.insert(all.end(), kEveryPath, value);
  return all;
}

TEST(Conversions, WideningIsExactInAnyFloatMode) {
  for (const DType dtype : kHalfTypes) {
    const Values expected = all_values(dtype);
    const auto widen = dtype == DType::float16 ? from_float16 : from_bfloat16;
    for (const Conditions& conditions : kConditions) {
      std::vector<float> widened(kPatterns);
      {
        const Under under(conditions);
        for (u32 bits = 0; bits < kPatterns; ++bits) widened[bits] = widen(static_cast<u16>(bits));
      }
      EXPECT_TRUE(same({widened.begin(), widened.end()}, expected)) << conditions.name;
    }
  }
}

TEST(Conversions, NarrowingRoundsToNearestEvenInAnyFloatMode) {
  for (const DType dtype : kHalfTypes) {
    const Probes probes(dtype, Ties::to_even);
    const std::vector<float> inputs(probes.inputs.begin(), probes.inputs.end());
    const Values values = all_values(dtype);
    const auto narrow = dtype == DType::float16 ? to_float16 : to_bfloat16;
    for (const Conditions& conditions : {kConditions.front(), kConditions.back()}) {
      Values results(inputs.size());
      {
        const Under under(conditions);
        for (std::size_t i = 0; i < inputs.size(); ++i) results[i] = values[narrow(inputs[i])];
      }
      EXPECT_TRUE(same(results, probes.nearest)) << to_string(dtype) << ", " << conditions.name;
    }
  }
}

TEST(Conversions, NarrowingKeepsInfinitiesAndEveryKindOfNan) {
  for (const u32 bits : {0x7F800000U, 0xFF800000U, 0x7F800001U, 0x7FFFFFFFU, 0xFFFFFFFFU}) {
    const auto input = bit_cast<float>(bits);
    EXPECT_TRUE(same({value_of(DType::float16, to_float16(input)),
                      value_of(DType::bfloat16, to_bfloat16(input))},
                     {input, input}));
  }
}

class KernelTable : public testing::TestWithParam<const cpu::Kernels*> {
 protected:
  const cpu::Kernels& kernels_ = *GetParam();
};

INSTANTIATE_TEST_SUITE_P(On, KernelTable, testing::ValuesIn(kernel_tables()),
                         [](const auto& table) { return std::string(table.param->name); });

TEST_P(KernelTable, MeasuresEvery16BitValue) {
  for (const DType dtype : kHalfTypes) {
    Values largest, sums, magnitudes, finite;
    for (u32 bits = 0; bits < kPatterns; ++bits) {
      std::array<u16, math::kSumLanes> row{};
      row[bits % 31 + bits / kSign] = static_cast<u16>(bits);
      math::ExactSum sum{};
      const u64 top =
          kernels_.measure({row.data(), math::kSumLanes, dtype}, math::NormKind::one, sum);
      largest.push_back(bit_cast<double>(top));
      magnitudes.push_back(std::abs(value_of(dtype, bits)));
      if (!std::isfinite(magnitudes.back())) continue;
      sums.push_back(math::value_of(sum));
      finite.push_back(magnitudes.back());
    }
    EXPECT_TRUE(same(largest, magnitudes)) << to_string(dtype);
    EXPECT_TRUE(same(sums, finite)) << to_string(dtype);
  }
}

TEST_P(KernelTable, TakesEvery16BitGradientIntoTheFirstMoment) {
  for (const DType dtype : kHalfTypes) {
    HostParameter p(DType::float32, Values(kPatterns), dtype, {});
    p.gradient = all_patterns();
    p.update(kernels_, {.beta1 = 0});
    Values expected = all_values(dtype);
    for (double& value : expected) value = std::abs(value) < 0x1P-125 ? 0 : value;
    EXPECT_TRUE(same(decode(DType::float32, p.exp_avg), expected)) << to_string(dtype);
  }
}

TEST_P(KernelTable, StartsEachMasterFromItsWeight) {
  for (const DType dtype : kHalfTypes) {
    HostParameter p = zeros(dtype, kPatterns);
    p.weight = all_patterns();
    p.update(kernels_, kIdle);
    EXPECT_TRUE(same(p.masters(), all_values(dtype))) << to_string(dtype);
    EXPECT_TRUE(same(weights_of(p), all_values(dtype))) << to_string(dtype);
  }
}

TEST_P(KernelTable, RoundsFloat16WeightsToNearestEvenAndKeepsTheirMasters) {
  static const Probes probes = Probes(DType::float16, Ties::to_even).between(0x1P-99, 65504);
  HostParameter p = arrive_at(kernels_, DType::float16, probes.inputs);
  EXPECT_TRUE(same(weights_of(p), probes.nearest));
  p.update(kernels_, kIdle);
  EXPECT_TRUE(same(decode(DType::float32, p.extra), probes.inputs));
}

TEST_P(KernelTable, SaturatesAFloat16WeightWhoseMasterIsFinite) {
  const Values masters = repeated({65505, 65520, -0x1P100, kInf, -kInf, kNan});
  HostParameter p = arrive_at(kernels_, DType::float16, masters);
  p.update(kernels_, kIdle);
  EXPECT_TRUE(same(weights_of(p), repeated({65504, 65504, -65504, kInf, -kInf, kNan})));
  EXPECT_TRUE(same(p.masters(), masters));
}

TEST_P(KernelTable, LetsAnEditedFloat16WeightWinOverItsMaster) {
  constexpr double kMaster = 1 + 0x1P-12;
  HostParameter p = arrive_at(kernels_, DType::float16, repeated({kMaster, kMaster, 1e6, kNan}));
  p.weight = encode(p.dtype, repeated({1, 1 + 0x1P-10, 0, 2}));
  p.update(kernels_, kIdle);
  EXPECT_TRUE(same(decode(DType::float32, p.extra), repeated({kMaster, 1 + 0x1P-10, 0, 2})));
}

constexpr double kLargestBFloat = 0x1.feP127;
constexpr double kLargestBFloatMaster = 0x1.fefffeP127;

TEST_P(KernelTable, SplitsABFloat16MasterWithoutLoss) {
  static const Probes probes =
      Probes(DType::bfloat16, Ties::away).between(0x1P-99, kLargestBFloatMaster);
  const HostParameter p = arrive_at(kernels_, DType::bfloat16, probes.inputs);
  EXPECT_TRUE(same(weights_of(p), probes.nearest));
  EXPECT_TRUE(same(p.masters(), probes.inputs));
}

TEST_P(KernelTable, JoinsEveryBFloat16MasterWhoseWeightIsNotZero) {
  static const Probes probes =
      Probes(DType::bfloat16, Ties::away).between(0x1P-134, kLargestBFloatMaster);
  HostParameter p = zeros(DType::bfloat16, probes.inputs.size());
  p.weight = encode(p.dtype, probes.nearest);
  for (std::size_t i = 0; i < probes.inputs.size(); ++i) {
    const auto low = static_cast<u16>(bit_cast<u32>(static_cast<float>(probes.inputs[i])));
    std::memcpy(&p.extra[2 * i], &low, sizeof low);
  }
  p.update(kernels_, kIdle);
  EXPECT_TRUE(same(p.masters(), probes.inputs));
}

TEST_P(KernelTable, KeepsABFloat16WeightFiniteWhileItsMasterIs) {
  const Values masters = repeated({0x1.ffP127, -0x1.fffffeP127, kInf, -kInf});
  EXPECT_TRUE(same(weights_of(arrive_at(kernels_, DType::bfloat16, masters)),
                   repeated({kLargestBFloat, -kLargestBFloat, kInf, -kInf})));
}

TEST_P(KernelTable, DoesNotRoundANanWithAFullMantissaToZero) {
  HostParameter p = zeros(DType::bfloat16, kEveryPath);
  std::ranges::fill(p.exp_avg, std::byte{0xFF});  // Its payload passes on to the master.
  p.update(kernels_, {});
  EXPECT_TRUE(same(weights_of(p), repeated({kNan})));
}

TEST_P(KernelTable, DropsTheRemainderOfAWeightSetToZeroOrInfinity) {
  const Values edits = repeated({0.0, -0.0, kInf, -kInf});
  for (const double remainder : {-32768, -1, 1, 32767}) {
    HostParameter p = zeros(DType::bfloat16, edits.size());
    p.weight = encode(p.dtype, edits);
    p.extra = encode(DType::int16, Values(edits.size(), remainder));
    EXPECT_TRUE(same(p.masters(), edits)) << remainder;
    p.update(kernels_, kIdle);
    EXPECT_TRUE(same(weights_of(p), edits)) << remainder;
  }
}

TEST_P(KernelTable, DecaysMomentsToZeroWithoutASubnormalResult) {
  Random random(1);
  HostParameter p(DType::bfloat16, random.uniform(kEveryPath), DType::float32,
                  random.spread(kEveryPath, -50, 5));
  constexpr Hyperparameters kSettings{.beta2 = 0.95};
  p.update(kernels_, kSettings);
  ASSERT_NE(decode(DType::float32, p.exp_avg_sq), Values(kEveryPath));
  std::ranges::fill(p.gradient, std::byte{0});
  std::feclearexcept(FE_ALL_EXCEPT);
  for (int step = 2; step <= 2000; ++step) p.update(kernels_, kSettings, step);
  EXPECT_EQ(std::fetestexcept(FE_UNDERFLOW), 0);
  EXPECT_EQ(decode(DType::float32, p.exp_avg), Values(kEveryPath));
  EXPECT_EQ(decode(DType::float32, p.exp_avg_sq), Values(kEveryPath));
}

}  // namespace
}  // namespace halfstep::test
