// Test data. It is held as doubles, which represent every element of every dtype exactly.
#pragma once

#include <gtest/gtest.h>
#include <halfstep/tensor.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <string>
#include <vector>

namespace halfstep::test {

using Values = std::vector<double>;
using Bytes = std::vector<std::byte>;

inline constexpr double kInf = std::numeric_limits<double>::infinity();
inline constexpr double kNan = std::numeric_limits<double>::quiet_NaN();
inline constexpr std::array kFloatingTypes{DType::float16, DType::bfloat16, DType::float32,
                                           DType::float64};
inline constexpr std::array kHalfTypes{DType::float16, DType::bfloat16};

/// Rounds each value to `dtype`.
Bytes encode(DType dtype, const Values& values);
Values decode(DType dtype, const Bytes& bytes);
Values rounded(DType dtype, const Values& values);
Values scaled(Values values, double factor);
Values joined(Values first, const Values& second);

/// The p-norm, straight from its definition.
double norm_of(const Values& values, double p);

/// Tells 0 from -0, and takes any NaN for any other.
testing::AssertionResult same(const Values& actual, const Values& expected);
/// Each within `absolute + relative * |expected|`.
testing::AssertionResult near(const Values& actual, const Values& expected, double absolute,
                              double relative = 0);
testing::AssertionResult contains(const std::string& text, const std::vector<std::string>& parts);

/// Depends on the bits of every value, and on their order.
std::uint64_t hash_of(const Values& values);

/// Made of integer arithmetic and exact scaling, so that it is the same on every machine.
class Random {
 public:
  explicit Random(std::uint64_t seed) : state_(seed) {}

  std::uint64_t bits();
  /// In [-limit, limit).
  Values uniform(std::size_t count, double limit = 1);
  /// Of either sign, and spread evenly over the exponents from `low` to `high`.
  Values spread(std::size_t count, int low, int high);

 private:
  std::uint64_t state_;
};

}  // namespace halfstep::test
