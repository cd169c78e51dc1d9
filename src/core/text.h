// Building messages.
#pragma once

#include <halfstep/error.h>
#include <halfstep/tensor.h>

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

namespace halfstep {

/// The shortest text that reads back as `value`.
std::string to_string(double value);
/// As "%f" writes it.
std::string fixed(double value, int decimals);
/// To that many significant digits, as "%g" writes it.
std::string roughly(double value, int digits = 3);
/// "[2, 3]".
std::string to_string(const std::vector<std::int64_t>& sizes);
/// "bfloat16 [2, 3] on cpu".
std::string describe(const TensorView& tensor);

/// At most 200 bytes of a text that may have any length.
std::string shortened(std::string_view text);
/// As 16 digits.
std::string to_hex(std::uint64_t value);
std::optional<std::uint64_t> from_hex(std::string_view digits);

template <class... Parts>
std::string cat(const Parts&... parts) {
  std::string text;
  const auto add = [&text]<class Part>(const Part& part) {
    if constexpr (std::is_convertible_v<const Part&, std::string_view>) {
      text += std::string_view(part);
    } else if constexpr (std::is_integral_v<Part>) {
      text += std::to_string(part);
    } else {
      text += to_string(part);
    }
  };
  (add(parts), ...);
  return text;
}

/// Throws `E` unless `holds`. The message is built only then.
template <class E = ArgumentError, class... Parts>
void require(bool holds, const Parts&... parts) {
  if (!holds) throw E(cat(parts...));
}

}  // namespace halfstep
