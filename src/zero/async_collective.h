// An async collective, like torch's Work. Memory that the communicator cannot reach is staged.
#pragma once

#include <halfstep/communicator.h>

#include <array>
#include <deque>
#include <memory>
#include <vector>

#include "backend/device_ops.h"

namespace halfstep::zero {

/// The arguments of an exchange, which several parts may fill in for different ranks.
struct Transfers {
  explicit Transfers(const Communicator& ranks) : to(ranks.size()), from(ranks.size()) {}

  std::vector<Bytes> to;
  std::vector<Bytes> from;
};

/// An owner that keeps two others alive.
inline std::shared_ptr<void> both(std::shared_ptr<void> first, std::shared_ptr<void> second) {
  return std::make_shared<std::array<std::shared_ptr<void>, 2>>(
      std::array{std::move(first), std::move(second)});
}

/// Call exactly one of `exchange`, `all_gather` and `reduce_scatter`. The collective runs after the
/// work queued in `ops`, and before work queued after `finish`.
class AsyncCollective {
 public:
  /// `memory` keeps halfstep's own buffer alive while the collective uses it.
  AsyncCollective(Communicator& ranks, Device device, DeviceOps& ops,
                  std::shared_ptr<void> memory = {});
  /// Waits, since the transport may still be writing.
  ~AsyncCollective();
  AsyncCollective(const AsyncCollective&) = delete;
  AsyncCollective& operator=(const AsyncCollective&) = delete;

  /// Whether `exchange` passes its tag on. If not, all ranks must start their calls in one order.
  [[nodiscard]] bool has_tags() const { return ranks_.has_tags(device_); }
  void exchange(std::vector<Bytes> to, std::vector<Bytes> from, int tag = 0);
  void exchange(Transfers transfers, int tag = 0) {
    exchange(std::move(transfers.to), std::move(transfers.from), tag);
  }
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

  /// The address that the transport reads or writes: `bytes` itself, or a staged copy on the host.
  void* carried(Bytes bytes, bool leaves, bool arrives);
  void* stream();

  Communicator& ranks_;
  DeviceOps& ops_;
  bool through_host_;
  Device device_;  // The device as the transport sees it.
  std::shared_ptr<StagingBuffers> staging_;
  std::vector<std::pair<Bytes, const void*>> arrivals_;
  std::unique_ptr<Pending> pending_;
};

}  // namespace halfstep::zero
