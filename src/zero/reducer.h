// Turns buckets of all ranks' gradients into this rank's shards of their means.
//
// Gradients travel in their own dtype. The rank that owns a shard sums it in rank order, and keeps
// the mean in float32 (float64 for such gradients), so it is never rounded to 16 bits.
//
// On the host, a gradient that has a bucket to itself and an owner is borrowed: the transport and
// the sum read it where it lies. All others are packed. Both give the same messages, so ranks need
// not agree on which they do.
//
// Across nodes a message takes two hops, and relays sum it in between. Where the communicator has
// tags, the second hop starts once the first has arrived. Elsewhere, as on NCCL, all ranks must
// make their calls in one order: it goes with the next message's first hop, or at the round's end.
// Ranks with several shard groups may differ in their next message, so they start it at once.
//
// On a GPU all of this runs on the side stream, which the caller must order with its own.
#pragma once

#include <deque>
#include <map>
#include <optional>

#include "backend/side_stream.h"
#include "zero/adaptive_timeout.h"
#include "zero/buckets.h"
#include "zero/mean_measures.h"
#include "zero/node_sum.h"

namespace halfstep::zero {

class Reducer {
 public:
  Reducer(const ShardPlan& shard_plan, Device device, SideStream& side, double norm_type);

  /// Allocates the means that these parameters still lack, in one allocation.
  void make_room(Indices parameters);
  /// The size from which a gradient should have a bucket to itself.
  [[nodiscard]] i64 alone_bytes(const ShardGroup& shard_group) const;
  /// Collective over the bucket's shard group. Sends the gradients, one per parameter of the
  /// bucket; an absent one counts as zeros. Stage 2 adds their mean to the one so far, and stage 1
  /// replaces it. When `timeout` runs out, messages pile up. The gradients have been copied at
  /// the marker, unless it keeps `owner`, which holds the memory of the bucket's only gradient.
  Marker send(const Bucket& bucket, std::span<const Operand> gradients,
              std::vector<StridedLayout> layouts, const std::shared_ptr<void>& owner,
              AdaptiveTimeout* timeout, int threads);
  /// Completes the messages that borrow a gradient, while `timeout` lasts.
  void return_borrowed(AdaptiveTimeout& timeout, int threads);
  /// Starts the second hops that have tags and need no wait.
  void relay_arrived(int threads);
  /// Call before any other call on the communicators. Starts all second hops, though those that
  /// have tags only while `timeout` lasts.
  void relay_all(AdaptiveTimeout& timeout, int threads);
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
  /// Gives up the second hop that waits for a next message. No other rank has started it either.
  void cancel_untagged_hop();
  /// Collective over the shard group. Averages each set's means over all sets.
  void average_sets(int shard_group, Indices parameters, int threads);
  /// Starts the means afresh.
  void reset(int threads);
  /// Frees the means and buffers until the next message, unless they hold gradients.
  void release_unless_filled();

  /// A parameter's mean gradient, indexed like the whole tensor, though only the shard exists.
  [[nodiscard]] Operand mean(std::size_t parameter) const;
  /// The same for the step, which reads it on the host if it is there.
  [[nodiscard]] Operand finished_mean(std::size_t parameter) const;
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
    std::shared_ptr<AsyncCollective> collective;  // Two messages' hops may share one.
    std::optional<NodeSum> node_sum;
    bool on_first_hop = false;
    Parts parts{};
    bool finds_faults = false;  // `parts` has one part for each sender, who has not checked it.
    std::vector<TensorChunk> means;
    std::vector<std::size_t> parameters;  // The parameter of each chunk of `means`.
  };
  /// A bucket's gradients.
  struct Sources {
    std::map<std::size_t, Operand> by_parameter;
    ChunkList list;
  };
  struct Mean {
    std::shared_ptr<void> memory;
    void* on_device = nullptr;  // Differs from `memory` only if that is the host's.
    bool filled = false;
  };

  /// Whether gradients may be borrowed, and it is the receiver that finds faults.
  [[nodiscard]] bool sums_on_host(const ShardGroup& shard_group) const;
  /// Lists the chunks of this rank's means that a message fills.
  void list_means(const Bucket& bucket, const Message& message, StagingBuffer& staging) const;
  /// Readies the staging buffer to receive a message directly, and returns its memory.
  const std::shared_ptr<void>& expect(const Bucket& bucket, const Message& message,
                                      StagingBuffer& staging);
  /// `start_of` gives the element of `memory` at which a position's slot starts.
  Marker pack(const Message& message, Sources& sources, void* memory,
              const std::function<i64(int)>& start_of, bool counts_faults);
  Marker send_packed(const Bucket& bucket, const Message& message, StagingBuffer& staging,
                     Sources& sources);
  Marker send_to_relays(const Bucket& bucket, const Message& message, StagingBuffer& staging,
                        Sources& sources);
  /// Gives the staging buffer a new collective, which keeps `memory` alive.
  AsyncCollective& start(StagingBuffer& staging, Communicator& ranks, std::shared_ptr<void> memory);
  void end_first_hop(StagingBuffer& staging, Transfers& second_hop, int threads);
  void start_second_hop(StagingBuffer& staging, int threads);
  void send_borrowed(const Bucket& bucket, const Message& message, StagingBuffer& staging,
                     void* gradient);
  /// Starts the exchange. `pieces` has the start of what goes to each position.
  void exchange(const ShardGroup& shard_group, const Message& message,
                std::span<void* const> pieces, StagingBuffer& staging,
                std::shared_ptr<void> memory);
  void sum(StagingBuffer& staging, int threads);
  StagingBuffer& next_staging(AdaptiveTimeout* timeout, int threads);
  /// False if `timeout` ran out first.
  bool unload_oldest(AdaptiveTimeout* timeout, int threads);
  void apply(const Rescales& rescales, int threads);
  void average_sets(const ShardGroup& shard_group, DType dtype, const Message& message,
                    int threads);

  const ShardPlan& shard_plan_;
  Device device_;
  SideStream& side_;
  DeviceOps& ops_;  // Those of `side_`.
  math::NormKind norm_kind_;
  MeanMeasures measures_;
  std::vector<Mean> means_;
  std::size_t mean_bytes_ = 0;
  std::vector<std::size_t> released_;     // The parameters whose means are to be allocated again.
  std::shared_ptr<math::Faults> faults_;  // One for each parameter, on the device.
  std::deque<StagingBuffer> stagings_;    // The messages in flight, oldest first.
  std::deque<Buffer> spare_;
  Buffer scratch_;     // For every NodeSum.
  Rescales rescales_;  // Rescales requested since the last message.
};

}  // namespace halfstep::zero
