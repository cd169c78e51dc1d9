#include "support/values.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>

namespace halfstep::test {
namespace {

/// The finaliser of SplitMix64.
std::uint64_t mix(std::uint64_t x) {
  x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9U;
  x = (x ^ (x >> 27)) * 0x94D049BB133111EBU;
  return x ^ (x >> 31);
}

template <class T>
void put(std::byte* to, T value) {
  std::memcpy(to, &value, sizeof value);
}

template <class T>
T get(const std::byte* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

void put(DType dtype, std::byte* to, double value) {
  switch (dtype) {
    case DType::float16:
      return put(to, to_float16(static_cast<float>(value)));
    case DType::bfloat16:
      return put(to, to_bfloat16(static_cast<float>(value)));
    case DType::float32:
      return put(to, static_cast<float>(value));
    case DType::float64:
      return put(to, value);
    case DType::int16:
      return put(to, static_cast<std::int16_t>(value));
    case DType::uint8:
      return put(to, static_cast<std::uint8_t>(value));
  }
}

double get(DType dtype, const std::byte* from) {
  switch (dtype) {
    case DType::float16:
      return from_float16(get<std::uint16_t>(from));
    case DType::bfloat16:
      return from_bfloat16(get<std::uint16_t>(from));
    case DType::float32:
      return get<float>(from);
    case DType::float64:
      return get<double>(from);
    case DType::uint8:
      return get<std::uint8_t>(from);
    default:
      return get<std::int16_t>(from);
  }
}

template <class Agree>
testing::AssertionResult all_agree(const Values& actual, const Values& expected, Agree agree) {
  if (actual.size() != expected.size()) {
    return testing::AssertionFailure() << actual.size() << " values, not " << expected.size();
  }
  const auto [a, e] = std::mismatch(actual.begin(), actual.end(), expected.begin(), agree);
  if (a == actual.end()) return testing::AssertionSuccess();
  return testing::AssertionFailure()
         << "element " << a - actual.begin() << " is " << *a << ", not " << *e;
}

}  // namespace

Bytes encode(DType dtype, const Values& values) {
  const std::size_t size = size_of(dtype);
  Bytes bytes(values.size() * size);
  for (std::size_t i = 0; i < values.size(); ++i) put(dtype, &bytes[i * size], values[i]);
  return bytes;
}

Values decode(DType dtype, const Bytes& bytes) {
  const std::size_t size = size_of(dtype);
  Values values(bytes.size() / size);
  for (std::size_t i = 0; i < values.size(); ++i) values[i] = get(dtype, &bytes[i * size]);
  return values;
}

Values rounded(DType dtype, const Values& values) { return decode(dtype, encode(dtype, values)); }

Values scaled(Values values, double factor) {
  for (double& value : values) value *= factor;
  return values;
}

Values joined(Values first, const Values& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

double norm_of(const Values& values, double p) {
  long double total = 0;
  for (const double value : values) {
    const double size = std::abs(value);
    total = p == kInf ? std::max<long double>(total, size) : total + std::pow(size, p);
  }
  return static_cast<double>(p == kInf ? total : std::pow(total, 1.0L / p));
}

testing::AssertionResult same(const Values& actual, const Values& expected) {
  return all_agree(actual, expected, [](double a, double e) {
    return std::isnan(e) ? std::isnan(a) : a == e && std::signbit(a) == std::signbit(e);
  });
}

testing::AssertionResult near(const Values& actual, const Values& expected, double absolute,
                              double relative) {
  return all_agree(actual, expected, [=](double a, double e) {
    return std::abs(a - e) <= absolute + relative * std::abs(e);
  });
}

testing::AssertionResult contains(const std::string& text, const std::vector<std::string>& parts) {
  for (const auto& part : parts) {
    if (text.find(part) == std::string::npos) {
      return testing::AssertionFailure() << "\"" << text << "\" lacks \"" << part << "\"";
    }
  }
  return testing::AssertionSuccess();
}

std::uint64_t hash_of(const Values& values) {
  std::uint64_t hash = 0;
  for (const double value : values) hash = mix(hash + 1 + std::bit_cast<std::uint64_t>(value));
  return hash;
}

std::uint64_t Random::bits() { return mix(state_ += 0x9E3779B97F4A7C15U); }

Values Random::uniform(std::size_t count, double limit) {
  Values values(count);
  for (double& value : values) value = (static_cast<double>(bits() >> 11) * 0x1P-52 - 1) * limit;
  return values;
}

Values Random::spread(std::size_t count, int low, int high) {
  Values values(count);
  for (double& value : values) {
    const int exponent = low + static_cast<int>(bits() % (high - low + 1));
    const std::uint64_t word = bits();
    value = std::ldexp(1 + static_cast<double>(word >> 12) * 0x1P-52, exponent);
    if ((word & 1) != 0) value = -value;
  }
  return values;
}

}  // namespace halfstep::test
