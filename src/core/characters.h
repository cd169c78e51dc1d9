// Text that comes from users and files, and may hold any bytes.
#pragma once

#include <string>
#include <string_view>

namespace halfstep {

/// The length of the UTF-8 character at the start of `text`, which is not empty. 0 if there is
/// none.
std::size_t character_bytes(std::string_view text);

/// With control characters and bytes that are not UTF-8 spelt out, so that a name cannot steer the
/// terminal.
std::string printable(std::string_view text);
/// The same, for a message that has line breaks of its own.
std::string printable_lines(std::string_view text);

}  // namespace halfstep
