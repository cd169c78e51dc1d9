// Text that comes from users and files, and may hold any bytes.
#pragma once

#include <string>
#include <string_view>

namespace halfstep {

/// The length of the UTF-8 character that starts the non-empty `text`. 0 if it is invalid.
std::size_t character_bytes(std::string_view text);

/// Escapes control characters and bytes that are not UTF-8, so a name cannot steer the terminal.
std::string printable(std::string_view text);
/// Like `printable`, but keeps line breaks.
std::string printable_lines(std::string_view text);

}  // namespace halfstep
