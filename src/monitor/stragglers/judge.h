// The timings that ranks exchange, as medians over their last steps, and the comparison of them.
#pragma once

#include <halfstep/stragglers.h>

#include <cstdint>
#include <span>
#include <string>
#include <vector>

namespace halfstep::stragglers {

inline constexpr const char* kOutside = "(outside sections)";

struct Quartiles {
  double low = 0;
  double median = 0;
  double high = 0;
};

/// A section's figures over the steps in which it ran, with repeats in a step added up.
struct Figures {
  bool waits = false;
  bool regular = true;  ///< The section ran in at least half of the steps.
  double calls = 1;
  double seconds = 0;
  Quartiles own{};  ///< Seconds, less nested sections and known waits.
  double end = 0;   ///< Seconds from the step's start to its last end.
  double work = 0;  ///< 0 if none was given, and so are the next two.
  double throughput = 0;
  Quartiles own_per_work{};
};

struct SectionTimes {
  std::string name;
  Figures figures;
};

struct Totals {
  std::int64_t steps = 0;
  double busy = 0;     ///< Seconds in a step, less known waits.
  double waiting = 0;  ///< The known waits.
  double early = 0;    ///< Seconds spent waiting for the last rank at this report.
  /// The time in no section. Its `end` is where the first section begins.
  Figures outside{};
};

struct RankTimes {
  Totals totals;
  std::vector<SectionTimes> sections;  ///< In the order in which they first began.
};

/// Reads no clock, so every rank computes the same report.
class Judge {
 public:
  explicit Judge(const StragglerOptions& options) : options_(options) {}

  StragglerReport judge(std::span<const RankTimes> ranks);
  void forget() { records_.clear(); }

 private:
  struct Record {
    std::int64_t slow = 0;  ///< Consecutive reports in which the rank was slow.
    std::int64_t sound = 0;
    bool in_episode = false;
  };

  StragglerOptions options_;
  std::vector<Record> records_;
};

}  // namespace halfstep::stragglers
