// Gathers one data-parallel group's headers without waiting, so that backward can go on.
#pragma once

#include <deque>
#include <memory>

#include "zero/adaptive_timeout.h"
#include "zero/header.h"
#include "zero/shard_plan.h"

namespace halfstep::zero {

class HeaderExchange {
 public:
  /// `usual` is the header that `post_usual` sends. All others have its size.
  HeaderExchange(Communicator& ranks, const std::string& usual, Device device, DeviceOps& ops);

  /// Posts the usual header, with no copy to the GPU. The result is never read.
  void post_usual(AdaptiveTimeout& timeout);
  void post(const std::string& header);
  /// Whether `collect` would return at once.
  [[nodiscard]] bool arrived(AdaptiveTimeout& timeout) const;
  /// The result of the last `post`.
  Headers collect();
  void finish();

 private:
  std::shared_ptr<void> allocate() { return memory_.allocate(slot_bytes_ * ranks_.size()); }
  void write(void* slots, const std::string& header);
  void start(const std::shared_ptr<void>& slots);

  Communicator& ranks_;
  DeviceOps& ops_;
  std::size_t slot_bytes_;
  Device device_;
  std::unique_ptr<DeviceOps> host_ = make_device_ops({}, {});
  DeviceOps& memory_;  // The ops of `device_`, where the slots are.
  std::shared_ptr<void> usual_;
  std::shared_ptr<void> posted_;
  std::deque<AsyncCollective> in_flight_;
};

}  // namespace halfstep::zero
