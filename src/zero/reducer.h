// Turns buckets of all ranks' gradients into this rank's shards of their means.
//
// Gradients travel in their own dtype. The rank that owns a shard sums it in rank order, and keeps
// the mean in float32 (float64 for such gradients), so it is never rounded to 16 bits.
//
// On the host, a gradient that has a bucket to itself and an owner is borrowed: the transport and
// the sum read it where it lies. All others are packed. Both give the same messages, so ranks need
// not agree on which they do.
#pragma once

#include <deque>
#include <map>
#include <optional>

#include "backend/device_ops.h"
#include "zero/buckets.h"
#include "zero/mean_measures.h"
#include "zero/patience.h"

namespace halfstep::zero {

class Reducer {
 public:
  Reducer(const ShardPlan& shard_plan, Device device, DeviceOps& ops, double norm_type);

  /// Allocates the means that these parameters still lack, in one allocation.
  void make_room(Indices parameters);
  /// The size from which a gradient should have a bucket to itself.
  [[nodiscard]] i64 alone_bytes() const;
  /// Collective over the bucket's shard group. Sends the gradients, one per parameter of the
  /// bucket; an absent one counts as zeros. Stage 2 adds their mean to the one so far, and stage 1
  /// replaces it. When `patience` runs out, messages pile up. The gradients have been copied when
  /// it returns, unless it keeps `owner`, which holds the memory of the bucket's only gradient.
  void send(const Bucket& bucket, std::span<const Operand> gradients,
            std::vector<StridedLayout> layouts, std::shared_ptr<void> owner, Patience* patience,
            int threads);
  /// Completes the messages that borrow a gradient, while `patience` lasts.
  void return_borrowed(Patience& patience, int threads);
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
  /// The totals of this rank's shard of the mean, or null if it must be measured.
  [[nodiscard]] const math::Totals* totals(std::size_t parameter) const {
    return filled(parameter) ? measures_.totals(parameter) : nullptr;
  }
  /// The NaNs and infinities that this rank found as it sent, for each parameter. Waits for a GPU.
  std::vector<math::Faults> faults();
  /// Collective over all shard groups. Adds the faults that the receivers found in its place.
  void add_faults_from_receivers(std::span<math::Faults> sent);
  [[nodiscard]] std::size_t mean_bytes() const { return mean_bytes_; }
  [[nodiscard]] std::size_t buffer_bytes() const;

 private:
  using Rescales = std::vector<std::pair<std::size_t, double>>;
  /// The memory of a message in flight: the incoming slots, then the outgoing ones.
  struct StagingBuffer {
    Rescales before;
    Buffer buffer;
    std::shared_ptr<void> borrowed;
    std::optional<AsyncCollective> collective;
    Parts parts{};
    std::vector<TensorChunk> means;
    std::vector<std::size_t> parameters;  // The parameter of each chunk of `means`.
  };
  struct Mean {
    std::shared_ptr<void> memory;
    bool filled = false;
  };

  /// Readies the staging buffer to receive a message, and returns its memory.
  const std::shared_ptr<void>& expect(const Bucket& bucket, const Message& message,
                                      StagingBuffer& staging);
  void send_packed(const Bucket& bucket, const Message& message, StagingBuffer& staging,
                   ChunkList& gradients, const std::map<std::size_t, Operand>& by_parameter);
  void send_borrowed(const Bucket& bucket, const Message& message, StagingBuffer& staging,
                     void* gradient);
  /// Starts the exchange. `pieces` has the start of what goes to each position.
  void exchange(const ShardGroup& shard_group, const Message& message,
                std::span<void* const> pieces, StagingBuffer& staging,
                std::shared_ptr<void> memory);
  void sum(StagingBuffer& staging, int threads);
  StagingBuffer& next_staging(Patience* patience, int threads);
  void unload_oldest(int threads);
  void apply(const Rescales& rescales, int threads);
  void average_sets(const ShardGroup& shard_group, DType dtype, const Message& message,
                    int threads);

  const ShardPlan& shard_plan_;
  Device device_;
  DeviceOps& ops_;
  math::NormKind norm_kind_;
  bool sums_on_host_;  // Then gradients may be borrowed, and it is the receiver that finds faults.
  MeanMeasures measures_;
  std::vector<Mean> means_;
  std::size_t mean_bytes_ = 0;
  std::shared_ptr<math::Faults> faults_;  // One for each parameter, on the device.
  std::deque<StagingBuffer> stagings_;    // The messages in flight, oldest first.
  std::deque<Buffer> spare_;
  Rescales rescales_;  // Rescales requested since the last message.
};

}  // namespace halfstep::zero
