// Turns buckets of all ranks' gradients into this rank's shards of their means.
//
// Gradients travel in their own dtype. The rank that owns a shard sums it in rank order, and keeps
// the mean in float32 (float64 for such gradients), so it is never rounded to 16 bits.
#pragma once

#include <deque>
#include <map>
#include <optional>

#include "backend/device_ops.h"
#include "zero/buckets.h"
#include "zero/patience.h"

namespace halfstep::zero {

class Reducer {
 public:
  Reducer(const ShardPlan& shard_plan, Device device, DeviceOps& ops);

  /// Allocates the means that these parameters still lack, in one allocation.
  void make_room(Indices parameters);
  /// Collective over the bucket's shard group. Copies the gradients, one per parameter of the
  /// bucket, before it returns; an absent one counts as zeros. Stage 2 adds their mean to the one
  /// so far, and stage 1 replaces it. When `patience` runs out, messages pile up.
  void send(const Bucket& bucket, std::span<const Operand> gradients,
            std::vector<StridedLayout> layouts, Patience* patience, int threads);
  /// Multiplies this rank's shard of a mean, as it is after all that has been sent.
  void rescale(std::size_t parameter, double factor) { rescales_.emplace_back(parameter, factor); }
  /// The next gradient that is sent starts this mean afresh.
  void drop(std::size_t parameter);
  /// Whether anything was sent since the mean was last dropped.
  [[nodiscard]] bool filled(std::size_t parameter) const { return means_[parameter].filled; }
  /// Drives progress on a transport that needs polling.
  void poll() const;
  /// Completes all messages in flight.
  void finish(int threads);
  /// Collective over the shard group. Averages each set's means over all sets.
  void average_sets(int shard_group, Indices parameters, int threads);
  /// Starts the means afresh.
  void reset(int threads);

  /// A parameter's mean gradient, indexed like the whole tensor, though only the shard exists.
  [[nodiscard]] Operand mean(std::size_t parameter) const;
  /// The NaNs and infinities that this rank has sent, for each parameter. Waits for a GPU.
  std::vector<math::Faults> faults();
  [[nodiscard]] std::size_t mean_bytes() const { return mean_bytes_; }
  [[nodiscard]] std::size_t buffer_bytes() const;

 private:
  using Rescales = std::vector<std::pair<std::size_t, double>>;
  /// The memory of a message in flight: the outgoing slots, then the incoming ones.
  struct StagingBuffer {
    Rescales before;
    Buffer buffer;
    std::optional<AsyncCollective> collective;
    Parts parts{};
    std::vector<TensorChunk> means;
  };
  struct Mean {
    std::shared_ptr<void> memory;
    bool filled = false;
  };

  void send(const Bucket& bucket, const Message& message, StagingBuffer& staging,
            ChunkList& gradients, const std::map<std::size_t, Operand>& by_parameter);
  StagingBuffer& next_staging(Patience* patience, int threads);
  void unload_oldest(int threads);
  void apply(const Rescales& rescales, int threads);
  void average_sets(const ShardGroup& shard_group, DType dtype, const Message& message,
                    int threads);

  const ShardPlan& shard_plan_;
  Device device_;
  DeviceOps& ops_;
  std::vector<Mean> means_;
  std::size_t mean_bytes_ = 0;
  std::shared_ptr<math::Faults> faults_;  // One for each parameter, on the device.
  std::deque<StagingBuffer> stagings_;    // The messages in flight, oldest first.
  std::deque<Buffer> spare_;
  Rescales rescales_;  // Rescales requested since the last message.
};

}  // namespace halfstep::zero
