#include "core/text.h"

#include <array>
#include <charconv>

#include "core/portable.h"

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

std::string in_bytes(std::uint64_t bytes) {
  if (bytes < 1000) return cat(bytes, " B");
  constexpr std::array kUnits{" kB", " MB", " GB", " TB"};
  double size = static_cast<double>(bytes) / 1000;
  std::size_t unit = 0;
  for (; size >= 1000 && unit + 1 < kUnits.size(); ++unit) size /= 1000;
  return fixed(size, 2) + kUnits[unit];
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

std::size_t character_bytes(std::string_view text) {
  const auto at = [text](std::size_t i) { return static_cast<u8>(text[i]); };
  const u8 lead = at(0);
  const std::size_t size = lead < 0x80   ? 1
                           : lead < 0xC2 ? 0
                           : lead < 0xE0 ? 2
                           : lead < 0xF0 ? 3
                                         : 4;
  if (size < 2) return size;
  if (lead > 0xF4 || text.size() < size) return 0;
  for (std::size_t i = 1; i < size; ++i) {
    if ((at(i) & 0xC0) != 0x80) return 0;
  }
  const bool too_long = (lead == 0xE0 && at(1) < 0xA0) || (lead == 0xF0 && at(1) < 0x90);
  const bool no_character = (lead == 0xED && at(1) >= 0xA0) || (lead == 0xF4 && at(1) >= 0x90);
  return too_long || no_character ? 0 : size;
}

std::string printable(std::string_view text) {
  std::string shown;
  while (!text.empty()) {
    const std::size_t size = character_bytes(text);
    const std::string_view character = text.substr(0, larger<std::size_t>(size, 1));
    const auto last = static_cast<u8>(character.back());
    // U+0080 to U+009F are controls too.
    const bool control = last < 0x20 || last == 0x7F || (text[0] == '\xC2' && last < 0xA0);
    shown += size == 0 || control ? "\\x" + to_hex(last).substr(14) : std::string(character);
    text.remove_prefix(character.size());
  }
  return shown;
}

std::string printable_lines(std::string_view text) {
  std::string shown;
  for (auto end = text.find('\n'); end != std::string_view::npos; end = text.find('\n')) {
    shown += printable(text.substr(0, end)) + '\n';
    text.remove_prefix(end + 1);
  }
  return shown + printable(text);
}

}  // namespace halfstep
