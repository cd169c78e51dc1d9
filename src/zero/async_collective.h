// One collective on its way. It goes through the host where the communicator cannot reach.
#pragma once

#include <halfstep/communicator.h>

#include <deque>
#include <memory>
#include <vector>

#include "backend/device_ops.h"

namespace halfstep::zero {

/// Call one of the three that start, once. They come after the work queued in `ops`, and work
/// queued after `finish` comes after them.
class AsyncCollective {
 public:
  /// `memory` is what halfstep owns of the memory that will travel.
  AsyncCollective(Communicator& ranks, Device device, DeviceOps& ops,
                  std::shared_ptr<void> memory = {});
  /// Waits, since the engine may still be writing.
  ~AsyncCollective();
  AsyncCollective(const AsyncCollective&) = delete;
  AsyncCollective& operator=(const AsyncCollective&) = delete;

  void exchange(std::vector<Bytes> to, std::vector<Bytes> from);
  void all_gather(void* slots, std::size_t bytes_per_rank);
  void reduce_scatter(Sums sums);

  void poll() const;
  /// Whether `finish` would return at once, after at most `limit`.
  [[nodiscard]] bool wait_for(std::chrono::milliseconds limit) const;
  void finish();

 private:
  struct StagingBuffers {
    std::shared_ptr<void> memory;
    std::deque<std::vector<char>> copies;
  };

  /// Where the engine will find or put these bytes.
  void* carried(Bytes bytes, bool leaves, bool arrives);
  void* stream();

  Communicator& ranks_;
  DeviceOps& ops_;
  bool through_host_;
  Device device_;  // As the engine sees it.
  std::shared_ptr<StagingBuffers> staging_;
  std::vector<std::pair<Bytes, const void*>> arrivals_;
  std::unique_ptr<Pending> pending_;
};

}  // namespace halfstep::zero
