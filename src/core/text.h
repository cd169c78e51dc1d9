#pragma once

#include <halfstep/error.h>
#include <halfstep/tensor.h>

#include <cstdint>
#include <initializer_list>
#include <optional>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

namespace halfstep {

/// The shortest text that reads back as `value`.
std::string to_string(double value);
/// Formats as "%f" does.
std::string fixed(double value, int decimals);
/// Formats to `digits` significant digits, as "%g" does.
std::string roughly(double value, int digits = 3);
/// Formats as "1.49 GB".
std::string in_bytes(std::uint64_t bytes);
/// Formats as "[2, 3]".
std::string to_string(const std::vector<std::int64_t>& sizes);
/// Formats as "bfloat16 [2, 3] on cpu".
std::string describe(const TensorView& tensor);

/// At most 200 bytes of a text that may have any length.
std::string shortened(std::string_view text);
/// Formats as 16 hexadecimal digits.
std::string to_hex(std::uint64_t value);
std::optional<std::uint64_t> from_hex(std::string_view digits);

/// A reference to anything that has a text. Erasing its type keeps each message from becoming a
/// function of its own, which was most of the library's code and build time.
class Printable {
 public:
  template <class T>
  Printable(const T& value) : value_(static_cast<const void*>(&value)), append_(&append<T>) {}
  Printable(const char* text) : value_(text), append_(&append_letters) {}

  void append_to(std::string& text) const { append_(text, value_); }

 private:
  template <class T>
  static void append(std::string& text, const void* erased) {
    const T& value = *static_cast<const T*>(erased);
    if constexpr (std::is_convertible_v<const T&, std::string_view>) {
      text += std::string_view(value);
    } else if constexpr (std::is_integral_v<T>) {
      text += std::to_string(value);
    } else {
      text += to_string(value);
    }
  }
  static void append_letters(std::string& text, const void* letters);

  const void* value_;
  void (*append_)(std::string&, const void*);
};

std::string concatenate(std::initializer_list<Printable> parts);

template <class... Parts>
[[gnu::always_inline]] inline std::string cat(const Parts&... parts) {
  return concatenate({parts...});
}

template <class E>
[[noreturn, gnu::cold, gnu::noinline]] void throw_error(std::initializer_list<Printable> parts) {
  throw E(concatenate(parts));
}

/// Throws `E` unless `holds`. The message is built only then.
template <class E = ArgumentError, class... Parts>
[[gnu::always_inline]] inline void require(bool holds, const Parts&... parts) {
  if (!holds) throw_error<E>({parts...});
}

// Text from users and files may hold any bytes.

/// The length of the UTF-8 character that starts the non-empty `text`. 0 if it is invalid.
std::size_t character_bytes(std::string_view text);

/// Escapes control characters and bytes that are not UTF-8, so a name cannot steer the terminal.
std::string printable(std::string_view text);
/// Like `printable`, but keeps line breaks.
std::string printable_lines(std::string_view text);

}  // namespace halfstep
