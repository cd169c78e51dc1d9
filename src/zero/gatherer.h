// All-gathers the weights that other ranks have updated.
//
// A large weight's shards go straight from one rank's tensor into the others', with no buffer and
// no copy. Small ones are packed together. The step starts every message, so waiting for one is not
// collective. The host updates each bucket just before it leaves, while earlier ones travel.
//
// Across nodes all weights are packed, and take two hops. The step starts both, so on the host it
// waits for the first. On a GPU all of this is only queued, on the side stream.
#pragma once

#include <deque>

#include "backend/side_stream.h"
#include "zero/async_collective.h"
#include "zero/buckets.h"
#include "zero/node_gather.h"

namespace halfstep::zero {

class Gatherer {
 public:
  Gatherer(const ShardPlan& shard_plan, Device device, SideStream& side);

  /// Collective over the parameters' shard groups. Also waits, unless `overlap_gather` is set.
  /// `before_sending`, if set, is called with each bucket's parameters.
  void start(Entries entries, Indices parameters, const BeforeSending& before_sending, int threads);
  /// Waits until this weight is complete, or all are. On a GPU, the caller's stream waits.
  void wait(std::optional<std::size_t> parameter);
  /// Call once all deliveries have finished, on a GPU too.
  void release_buffers() { buffers_.clear(); }
  [[nodiscard]] std::size_t buffer_bytes() const;

 private:
  struct Delivery {
    std::shared_ptr<AsyncCollective> collective;  // Two messages' hops may share one.
    std::shared_ptr<void> packed;
    ChunkList arrivals;
    bool takes_memory = false;
    std::optional<NodeGather> first_hop;  // Set until the second hop has started.
  };

  void send_all(Entries entries, Indices parameters, const BeforeSending& before_sending,
                int threads);
  /// After an error the caller may free the weights, so nothing may be left that writes to them.
  void abandon();
  /// Takes all weights to be complete after the work queued so far.
  void restart();
  void send_in_place(const ShardGroup& shard_group, const Entry& entry, const Member& member,
                     int threads);
  void send_packed(const Bucket& bucket, const Message& message, Entries entries, int threads);
  /// Adds a delivery, and packs this rank's slot. `start_of` gives a position's first element.
  Delivery& pack(const Bucket& bucket, const Message& message, Entries entries, std::size_t bytes,
                 const std::function<i64(int)>& start_of, int threads);
  void send_to_relays(const Bucket& bucket, const Message& message, Entries entries, int threads);
  /// Gives the delivery a new collective, which keeps its buffer and `more` alive.
  const std::shared_ptr<AsyncCollective>& start_collective(Delivery& delivery, Communicator& ranks,
                                                           const std::shared_ptr<void>& more = {});
  static void end_first_hop(Delivery& delivery, Transfers& second_hop);
  /// Starts the second hop of the last message, if it has one.
  void start_second_hop();
  Delivery& next_delivery(bool takes_memory);
  /// Buffers are kept, since a GPU reads one after its delivery has finished.
  std::shared_ptr<void> next_buffer(std::size_t bytes);
  void finish_oldest();

  const ShardPlan& shard_plan_;
  Device device_;
  SideStream& side_;
  DeviceOps& ops_;       // Those of `side_`.
  bool only_queues_;     // Finishing a delivery does not block the host.
  bool reuses_buffers_;  // Otherwise all messages are in flight at once, each with its buffer.
  std::vector<Buffer> buffers_;
  std::size_t buffers_taken_ = 0;
  std::deque<Delivery> deliveries_;
  // Entry n marks the end of this gather's first n deliveries, once these have finished.
  std::vector<Marker> finished_{nullptr};
  std::vector<std::size_t> whole_after_;  // For each parameter, how many must have finished.
};

/// Starts to fill in the other ranks' shards of a contiguous tensor, in the state's order.
void exchange_shards(AsyncCollective& collective, const ShardGroup& shard_group,
                     const Member& member, void* whole, DType dtype);

}  // namespace halfstep::zero
