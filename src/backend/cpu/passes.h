// The passes over memory, for any strides and on all threads.
#pragma once

#include <span>
#include <vector>

#include "backend/cpu/kernels.h"
#include "backend/work.h"

namespace halfstep::cpu {

class Passes {
 public:
  explicit Passes(const Kernels& kernels) : kernels_(kernels) {}

  /// Fills one Totals for each group.
  void measure(const Work& work, math::Totals* totals);
  /// After `measure`, fills one Faults for each segment.
  void count_faults(const Work& work, std::span<const math::GroupDecision> groups,
                    std::vector<math::Faults>& faults);
  /// Adds each segment's gradient to its tensor stats.
  void stats(const Work& work, math::TensorStats* tensor_stats);
  /// Updates every segment that has a gradient, and counts its step. `tensor_stats` may be null.
  void update(const Work& work, std::span<const math::GroupDecision> groups,
              math::TensorStats* tensor_stats);

  [[nodiscard]] std::size_t buffer_bytes() const;

 private:
  struct alignas(64) ThreadTotals : math::Totals {};

  void plan(const Work& work);
  template <class Visit>
  void for_each_run(const Work& work, const Visit& visit, bool with_weights = false);

  const Kernels& kernels_;
  u64 revision_ = 0;
  int workers_ = 1;
  i64 elements_ = 0;
  std::vector<Chunk> chunks_;
  std::vector<u64> largest_;  // Each chunk's maximum, so a skip rereads only faulty chunks.
  std::vector<ThreadTotals> partial_;
};

/// Counts a step for each segment that has a gradient. Call it before the updates.
void count_steps(const Work& work);
/// Updates a segment's elements from `first` on, whose gradient and weight are at hand. Adds the
/// masters and their change to `stats`, unless that is null. Threads may share `stats`.
void update_part(const Kernels& kernels, const Segment& segment, i64 first,
                 const ElementSpan& gradient, void* weight, const math::Settings& settings,
                 const math::GroupDecision& group, math::TensorStats* stats);

/// The host versions of Backend::copy_master and Backend::reset_master.
void read_master(const Segment& segment, std::span<const StridedLayout> layouts, void* out);
void reset_master(const Segment& segment, std::span<const StridedLayout> layouts);

}  // namespace halfstep::cpu
