// Averages gradients over data-parallel ranks.
//
// A bucket is cut into one shard for each rank. An all-to-all brings each rank everyone's copy of
// its shard, it sums them in rank order in a wider type, and an all-gather spreads the means. So
// 16-bit gradients travel as 16 bits, cannot overflow, and come out the same on every rank.
#pragma once

#include <set>
#include <utility>

#include "backend/buffer.h"
#include "step/gradient_sync.h"

namespace halfstep {

/// A mean goes in place only where all ranks can take it, and otherwise into a stand-in.
class AllReduceSync final : public GradientSync {
 public:
  static constexpr i64 kBucketBytes = i64{16} << 20;

  explicit AllReduceSync(std::vector<DataGroup> data_groups)
      : data_groups_(std::move(data_groups)) {}

  [[nodiscard]] std::vector<const DataGroup*> data_groups() const override;
  void add_memory(MemoryUse& use) const override { use.buffers += own_.bytes() + others_.bytes(); }
  void gradient_changed(std::size_t parameter) override { averaged_.erase(parameter); }
  std::vector<Headers> meet(const SyncScope& scope,
                            std::span<const std::optional<Status>> own) override;
  void average(const SyncScope& scope, std::size_t data_group, const Headers& headers,
               Indices places, Indices resent) override;
  void end_exchange(Parameters& /*all*/, bool for_step) override {
    if (for_step) averaged_.clear();
  }

 private:
  struct Move {
    Operand from;
    Operand to;
    i64 count;
  };

  void average_moves(Communicator& ranks, std::span<const Move> moves, ChunkList& list,
                     DeviceContext& device);
  void average_bucket(Communicator& ranks, i64 count, ChunkList& list,
                      std::vector<TensorChunk>& back, DeviceContext& device);

  std::vector<DataGroup> data_groups_;
  std::set<std::size_t> averaged_;  // Gradients that already hold their mean.
  Buffer own_;
  Buffer others_;
};

}  // namespace halfstep
