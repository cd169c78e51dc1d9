// A command's arguments, and reading the values of its options.
#pragma once

#include <halfstep/tensor.h>

#include <cstdint>
#include <map>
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

std::string lower_case(std::string text);

/// These two throw UsageError.
DType dtype_named(const std::string& name);
/// Parses a count from 1 to `most`. Commas or underscores may separate its digits, and it may end
/// in k, M, B or T, in either case.
std::int64_t count_in(const std::string& option, const std::string& text, std::int64_t most);

}  // namespace halfstep::cli
