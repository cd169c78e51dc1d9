// Compares the ranks' times. Reads no clock, so every rank computes the same report.
#pragma once

#include <halfstep/stragglers.h>

#include <span>

#include "monitor/stragglers/times.h"

namespace halfstep::stragglers {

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
