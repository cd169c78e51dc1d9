// Reading the values of options, and writing for people.
#pragma once

#include <halfstep/tensor.h>

#include <chrono>
#include <cstdint>
#include <exception>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

namespace halfstep::cli {

/// The command line is wrong.
class UsageError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// These two throw UsageError.
DType dtype_named(const std::string& name);
/// From 1 to `most`. It may end in k, M or B.
std::int64_t count_in(const std::string& option, const std::string& text, std::int64_t most);

/// With control characters spelt out, so that a name from a file cannot steer the terminal.
std::string printable(std::string_view text);
/// "1.49 GB".
std::string in_bytes(std::uint64_t bytes);
std::string table(const std::vector<std::vector<std::string>>& rows);

/// Thrown by a Meter after Ctrl-C, so that no half-written file is left.
struct Interrupted : std::exception {
  explicit Interrupted(int number) : signal(number) {}

  int signal;
};

/// Shows progress on standard error, once the work has taken a second.
class Meter {
 public:
  explicit Meter(std::string verb);
  ~Meter();
  Meter(const Meter&) = delete;
  Meter& operator=(const Meter&) = delete;

  void operator()(std::uint64_t done, std::uint64_t total);

 private:
  std::string verb_;
  std::chrono::steady_clock::time_point next_;
  bool on_terminal_;
  bool shown_ = false;
};

}  // namespace halfstep::cli
