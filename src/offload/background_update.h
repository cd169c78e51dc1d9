// An update that runs while the caller goes on, and who waits for which of its weights.
#pragma once

#include <condition_variable>
#include <mutex>
#include <optional>

#include "offload/pass_cutter.h"
#include "offload/worker.h"

namespace halfstep::offload {

class BackgroundUpdate {
 public:
  /// The order in which to update so many segments: that in which the caller last waited for them.
  const std::vector<std::size_t>& order(std::size_t segments);
  /// Starts `update`, which must not throw, and calls `land` on each batch of `pass`.
  void start(const Pass& pass, std::function<void()> update);
  /// Notes that a batch's weights are on the GPU.
  void land(const Pass& batch);
  /// Waits until a segment's weights have landed, or else until the update has ended.
  void wait(std::optional<std::size_t> segment);
  /// Whether the caller has yet to see the update's end.
  [[nodiscard]] bool is_running() const { return ended_.valid(); }

 private:
  std::vector<std::size_t> order_;
  std::vector<std::size_t> turns_;  // When the caller first waited for each segment.
  std::size_t next_turn_ = 0;
  std::future<void> ended_;
  std::mutex mutex_;
  std::condition_variable landed_;
  std::vector<i64> missing_;  // Each segment's elements that have yet to land.
  bool has_ended_ = true;
  Worker worker_;  // Last, so that the update ends before the rest is destroyed.
};

}  // namespace halfstep::offload
