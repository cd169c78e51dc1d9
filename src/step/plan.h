// Turns parameters into the tables that a back end works from. Segment i is parameter i.
#pragma once

#include <vector>

#include "backend/work.h"
#include "step/parameters.h"

namespace halfstep {

/// The segment of a parameter that this rank updates. Appends to `layouts` for a strided weight.
Segment segment_of(const Entry& entry, std::vector<StridedLayout>& layouts);
Operand gradient_of(const Entry& entry, std::vector<StridedLayout>& layouts);

/// Throws StepError for gradients that cannot be stepped together, whatever their state.
void check_steppable(const Parameters& parameters);

class Plan {
 public:
  /// Brings the tables up to date. In the steady state that is only the gradients' addresses.
  void refresh(Parameters& parameters);
  /// Valid until the next `refresh`. The settings are left to the caller.
  [[nodiscard]] Work work() const;
  [[nodiscard]] std::size_t bytes() const;

 private:
  std::vector<Segment> segments_;
  std::vector<StridedLayout> layouts_;
  std::vector<Operand> gradients_;
  std::vector<std::size_t> unsharded_;  // The parameters whose own gradient is read.
  u64 revision_ = 0;
};

}  // namespace halfstep
