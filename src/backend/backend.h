// The interface between the optimizer and a device.
#pragma once

#include <halfstep/communicator.h>
#include <halfstep/report.h>

#include <memory>
#include <span>
#include <vector>

#include "backend/work.h"
#include "math/decision.h"

namespace halfstep {

/// The results of one step.
struct StepRecord {
  math::Decision decision{};
  std::vector<math::GroupDecision> groups;
  /// From a GPU, each group's settings, with a learning rate that it read from a tensor.
  std::vector<math::Settings> settings;
  std::vector<math::Faults> faults;             ///< One for each segment, if the step was skipped.
  std::vector<math::TensorStats> tensor_stats;  ///< One for each segment, if `math::wants_stats`.
  Timings timings;
};

/// `now` suits memory that a kernel will read first; `on_write`, memory about to be copied into.
enum class Paging : std::uint8_t { now, on_write };

class Backend {
 public:
  virtual ~Backend() = default;

  /// Zeroed memory for state, on `state_device`, aligned to at least 64 bytes.
  virtual std::shared_ptr<void> allocate(std::size_t bytes, Paging paging, int threads) = 0;
  [[nodiscard]] virtual Device state_device() const { return {}; }
  /// Where that memory is a file, the size of its pages, on which each array should start. Else 0.
  [[nodiscard]] virtual std::size_t page_bytes() const { return 0; }
  /// The bytes in the back end's tables.
  [[nodiscard]] virtual std::size_t buffer_bytes() const = 0;

  virtual math::Control control() = 0;
  virtual void set_control(const math::Control& control) = 0;
  virtual math::NormHistory history() = 0;
  virtual void set_history(const math::NormHistory& history) = 0;
  /// The control block's loss scale, in place.
  virtual Tensor loss_scale() = 0;

  // The phases of a step, in order. Between the first two, the caller gathers the slots.
  virtual Slots measure(const Work& work) = 0;
  virtual void decide(const Work& work) = 0;
  /// Updates the weights or, if the step is skipped, counts the faults.
  virtual void update(const Work& work) = 0;
  /// In place of `update`, where the back end can: does all of it but the weights, which
  /// `update_segments` must then update, each once. False if `update` is to be called after all.
  virtual bool begin_update(const Work& /*work*/) { return false; }
  virtual void update_segments(const Work& /*work*/, std::span<const std::size_t> /*segments*/) {}
  /// After `update`, for its deferred segments.
  virtual void run_pass(const Pass& pass) = 0;
  /// Adds the passes' time and stats to the step's record.
  virtual void end_passes() = 0;
  /// How many later steps may be queued before the host needs a step's record.
  [[nodiscard]] virtual int lag() const { return 0; }
  /// Waits for the record of the step `age` steps before the last. `age` is at most `lag`.
  virtual const StepRecord& record(int age) = 0;
  /// The last step's tensor stats on `state_device`, in stream order. Does not wait.
  virtual const void* tensor_stats() = 0;

  /// A copy of the segment's masters, on the weight's device. With no `extra`, of its weights.
  virtual std::shared_ptr<void> copy_master(const Segment& segment,
                                            std::span<const StridedLayout> layouts) = 0;
  /// Sets the segment's average to its masters.
  virtual void start_average(const Segment& segment, std::span<const StridedLayout> layouts) = 0;
  /// Sets the segment's masters to its weights.
  virtual void reset_master(const Segment& segment, std::span<const StridedLayout> layouts) = 0;

  // The rest is for devices whose work is queued, and may be captured as a graph and replayed.

  virtual void set_stream(void* /*stream*/) {}
  /// Whether work is being recorded rather than run.
  virtual bool capturing() { return false; }
  /// If steps were captured, the record of the last one that ran. Waits for it.
  virtual const StepRecord* replayed_record() { return nullptr; }
  /// Makes later graph replays use these settings.
  virtual void set_group_settings(std::size_t /*group*/, const math::Settings& /*values*/) {}
  /// Call before memory that earlier steps used goes away.
  virtual void release_work() {}
};

/// Throws ArgumentError if this build or machine cannot step on `device`.
std::unique_ptr<Backend> make_backend(Device device, const Allocator& allocator);

}  // namespace halfstep
