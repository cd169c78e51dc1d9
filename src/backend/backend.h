// What the optimizer needs of a device.
#pragma once

#include <halfstep/communicator.h>
#include <halfstep/report.h>

#include <memory>
#include <span>
#include <vector>

#include "backend/work.h"
#include "math/decision.h"

namespace halfstep {

/// All that one step found.
struct StepRecord {
  math::Decision decision{};
  std::vector<math::GroupDecision> groups;
  std::vector<math::Faults> faults;  ///< One for each segment, if the step was skipped.
  Timings timings;
};

/// `now` suits memory that a kernel will read first; `on_write`, memory about to be copied into.
enum class Paging : std::uint8_t { now, on_write };

class Backend {
 public:
  virtual ~Backend() = default;

  /// Zeroed memory for state, aligned to at least 64 bytes.
  virtual std::shared_ptr<void> allocate(std::size_t bytes, Paging paging, int threads) = 0;
  /// The bytes in its tables.
  [[nodiscard]] virtual std::size_t buffer_bytes() const = 0;

  virtual math::Control control() = 0;
  virtual void set_control(const math::Control& control) = 0;

  // The phases of a step, in order. Between the first two, the caller gathers the slots.
  virtual Slots measure(const Work& work) = 0;
  virtual void decide(const Work& work) = 0;
  /// Updates the weights or, if the step is skipped, counts the faults.
  virtual void update(const Work& work) = 0;
  /// Of the last step.
  virtual const StepRecord& record() = 0;

  /// Writes the segment's masters to `out`. With no `extra`, they equal the weights.
  virtual void read_master(const Segment& segment, std::span<const Walk> walks, void* out) = 0;
  /// Sets the segment's masters to its weights.
  virtual void reset_master(const Segment& segment, std::span<const Walk> walks) = 0;
};

/// Throws ArgumentError if this build or machine cannot step on `device`.
std::unique_ptr<Backend> make_backend(Device device);

}  // namespace halfstep
