// The threads and floating-point modes that a caller may step with. None may change a result.
#pragma once

#include <array>
#include <cfenv>

namespace halfstep::test {

struct Conditions {
  const char* name;
  int threads = 1;
  int rounding = FE_TONEAREST;
  bool flush = false;  ///< Subnormal inputs and results count as zero.
};

inline constexpr std::array<Conditions, 7> kConditions{{
    {"1 thread"},
    {"2 threads", 2},
    {"7 threads", 7},
    {"rounding down", 1, FE_DOWNWARD},
    {"flushing subnormals", 1, FE_TONEAREST, true},
    {"2 threads rounding up", 2, FE_UPWARD},
    {"7 threads truncating and flushing", 7, FE_TOWARDZERO, true},
}};

/// Puts this thread and OpenMP's workers in that mode for its lifetime.
class Under {
 public:
  explicit Under(const Conditions& conditions);
  ~Under();
  Under(const Under&) = delete;
  Under& operator=(const Under&) = delete;

  /// Whether this thread's arithmetic follows the mode.
  [[nodiscard]] bool in_force() const;

 private:
  Conditions conditions_;
};

}  // namespace halfstep::test
