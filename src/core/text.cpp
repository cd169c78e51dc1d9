#include "core/text.h"

#include <array>
#include <charconv>

namespace halfstep {
namespace {

std::string formatted(double value, std::chars_format format, int precision) {
  std::array<char, 400> text{};  // Enough for the largest double.
  return {text.data(), std::to_chars(text.begin(), text.end(), value, format, precision).ptr};
}

}  // namespace

void Printable::append_letters(std::string& text, const void* letters) {
  text += static_cast<const char*>(letters);
}

std::string concatenate(std::initializer_list<Printable> parts) {
  std::string text;
  for (const Printable& part : parts) part.append_to(text);
  return text;
}

std::string to_string(double value) {
  std::array<char, 32> text{};
  return {text.data(), std::to_chars(text.data(), text.data() + text.size(), value).ptr};
}

std::string fixed(double value, int decimals) {
  return formatted(value, std::chars_format::fixed, decimals);
}

std::string roughly(double value, int digits) {
  return formatted(value, std::chars_format::general, digits);
}

std::string to_string(const std::vector<std::int64_t>& sizes) {
  std::string text;
  for (const auto size : sizes) text += cat(text.empty() ? "" : ", ", size);
  return cat("[", text, "]");
}

std::string describe(const TensorView& tensor) {
  return cat(tensor.dtype, " ", tensor.shape, " on ", tensor.device);
}

std::string shortened(std::string_view text) {
  constexpr std::size_t kMost = 200;
  return text.size() <= kMost ? std::string(text) : cat(text.substr(0, kMost - 3), "...");
}

std::string to_hex(std::uint64_t value) {
  std::string digits(16, '0');
  for (auto digit = digits.rbegin(); value != 0; ++digit, value >>= 4) {
    *digit = "0123456789abcdef"[value & 15];
  }
  return digits;
}

std::optional<std::uint64_t> from_hex(std::string_view digits) {
  std::uint64_t value = 0;
  std::from_chars(digits.data(), digits.data() + digits.size(), value, 16);
  return to_hex(value) == digits ? std::optional(value) : std::nullopt;
}

}  // namespace halfstep
