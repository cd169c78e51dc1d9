// Text output for a terminal.
#pragma once

#include <chrono>
#include <cstdint>
#include <exception>
#include <string>
#include <vector>

#include "core/text.h"

namespace halfstep::cli {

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
