// Brings each rank the weights that the others have updated.
//
// A large weight's shards go straight from one rank's tensor into the others', with no buffer and
// no copy. Small ones are packed together. Every message is started by the step, so that waiting
// for one is a rank's own affair.
#pragma once

#include <deque>

#include "backend/buffer.h"
#include "zero/async_collective.h"
#include "zero/buckets.h"

namespace halfstep::zero {

class Gatherer {
 public:
  Gatherer(const ShardPlan& shard_plan, DeviceOps& ops);

  /// Collective over the parameters' circles. Without `overlap_gather` it also waits.
  void start(Entries entries, std::span<const std::size_t> parameters, int threads);
  /// Until this weight is whole.
  void wait(std::size_t parameter);
  void wait_for_all();
  [[nodiscard]] std::size_t buffer_bytes() const;

 private:
  struct Delivery {
    std::unique_ptr<AsyncCollective> collective;
    std::shared_ptr<void> packed;
    ChunkList arrivals;
    bool takes_memory = false;
  };

  void send_all(Entries entries, std::span<const std::size_t> parameters, int threads);
  /// After an error the caller may free the weights, so nothing may be left that writes to them.
  void abandon();
  void send_in_place(const ShardGroup& shard_group, const Entry& entry, const Member& member,
                     int threads);
  void send_packed(const Bucket& bucket, const Message& message, Entries entries, int threads);
  Delivery& next_delivery(bool takes_memory);
  /// Kept, since on a GPU it is read after its delivery has finished.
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

/// Starts to fill in the shards that others have of a tensor without gaps, in the state's order.
void exchange_shards(AsyncCollective& collective, const ShardGroup& shard_group,
                     const Member& member, void* whole, DType dtype);

}  // namespace halfstep::zero
