// A command's arguments, and reading the values of its options.
#pragma once

#include <halfstep/tensor.h>

#include <cstdint>
#include <map>
#include <optional>
#include <stdexcept>
#include <string>
#include <vector>

namespace halfstep::cli {

struct Arguments {
  std::vector<std::string> operands;
  std::map<std::string, std::string> options;
};

/// The command line is wrong.
class UsageError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// These read one option, and throw UsageError for a wrong value.

std::optional<DType> dtype_option(const Arguments& arguments);
std::string word_or(const Arguments& arguments, const std::string& name,
                    const std::string& fallback, const std::vector<std::string>& choices);
/// A count from 1 to `most`. Commas or underscores may separate its digits, and it may end in k, M,
/// B or T, in either case.
std::int64_t count_or(const Arguments& arguments, const std::string& name, std::int64_t fallback,
                      std::int64_t most);
/// Bytes, such as "24GB", "24 GiB" or "1.5t". Only 0 needs no unit.
std::optional<std::uint64_t> size_option(const Arguments& arguments, const std::string& name);

}  // namespace halfstep::cli
