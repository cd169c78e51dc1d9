// Numbers and a log's texts, written for people.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace halfstep::cli::report {

/// `text` with U+FFFD in place of bytes that are not UTF-8.
std::string as_utf8(std::string_view text);
/// At most `bytes` of `text` and an ellipsis, cut between characters.
std::string clipped(std::string_view text, std::size_t bytes = 200);
/// `text` escaped for an HTML element, with control characters spelt out.
std::string escaped(std::string_view text);

/// A rounded number: "0.00312", "65536", "1.2e-7", "NaN".
std::string brief(double value, int digits = 3);
/// A count with thousands separators: "1,200".
std::string with_commas(std::int64_t count);
/// A count and its noun: "1 step", "1,200 steps".
std::string plural(std::int64_t count, std::string_view noun);
/// A duration in a fitting unit: "1.2 ms", "3.5 h".
std::string duration(double seconds);
/// A range of steps: "step 3", "steps 3 to 9".
std::string steps_between(std::int64_t first, std::int64_t last);

}  // namespace halfstep::cli::report
