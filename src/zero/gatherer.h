// All-gathers the weights that other ranks have updated.
//
// A large weight's shards go straight from one rank's tensor into the others', with no buffer and
// no copy. Small ones are packed together. The step starts every message, so waiting for one is not
// collective. The host updates each bucket just before it leaves, while earlier ones travel.
#pragma once

#include <deque>

#include "backend/device_ops.h"
#include "zero/async_collective.h"
#include "zero/buckets.h"

namespace halfstep::zero {

class Gatherer {
 public:
  Gatherer(const ShardPlan& shard_plan, DeviceOps& ops)
      : shard_plan_(shard_plan), ops_(ops), whole_after_(shard_plan.members.size()) {}

  /// Collective over the parameters' shard groups. Also waits, unless `overlap_gather` is set.
  /// `before_sending`, if set, is called with each bucket's parameters.
  void start(Entries entries, Indices parameters, const BeforeSending& before_sending, int threads);
  /// Waits until this weight is complete, or all are.
  void wait(std::optional<std::size_t> parameter);
  [[nodiscard]] std::size_t buffer_bytes() const;

 private:
  struct Delivery {
    std::unique_ptr<AsyncCollective> collective;
    std::shared_ptr<void> packed;
    ChunkList arrivals;
    bool takes_memory = false;
  };

  void send_all(Entries entries, Indices parameters, const BeforeSending& before_sending,
                int threads);
  /// After an error the caller may free the weights, so nothing may be left that writes to them.
  void abandon();
  void send_in_place(const ShardGroup& shard_group, const Entry& entry, const Member& member,
                     int threads);
  void send_packed(const Bucket& bucket, const Message& message, Entries entries, int threads);
  Delivery& next_delivery(bool takes_memory);
  /// Buffers are kept, since a GPU reads one after its delivery has finished.
  std::shared_ptr<void> next_buffer(std::size_t bytes);
  void finish_oldest();

  const ShardPlan& shard_plan_;
  DeviceOps& ops_;
  std::vector<Buffer> buffers_;
  std::size_t buffers_taken_ = 0;
  std::deque<Delivery> deliveries_;
  u64 finished_ = 0;
  std::vector<u64> whole_after_;  // For each parameter, how many deliveries must have finished.
};

/// Starts to fill in the other ranks' shards of a contiguous tensor, in the state's order.
void exchange_shards(AsyncCollective& collective, const ShardGroup& shard_group,
                     const Member& member, void* whole, DType dtype);

}  // namespace halfstep::zero
